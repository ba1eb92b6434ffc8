include(${PROJECT_SOURCE_DIR}/cmake/Embed.cmake)
file(GLOB STATUS_PAGE CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
     status_page/*.css status_page/*.html status_page/*.js status_page/*.svg)
sfi_embed(EMBEDDED_SOURCE api/openapi.json ${STATUS_PAGE})

# Each api/dialects/NAME_dialect.cpp defines a function of that name.
file(GLOB dialects CONFIGURE_DEPENDS api/dialects/*_dialect.cpp)
list(TRANSFORM dialects REPLACE ".*/(.*)\\.cpp" "\\1()")
list(JOIN dialects ", &" dialects)
file(CONFIGURE OUTPUT dialects.cpp @ONLY CONTENT [[
#include "coordinator/api/dialects/dialect.h"
namespace sfi {
const Dialect &@dialects@;  // NOLINT
std::vector<const Dialect*> all_dialects() { return {&@dialects@}; }
}  // namespace sfi
]])

sfi_library(coordinator
  SOURCES ${EMBEDDED_SOURCE} ${CMAKE_CURRENT_BINARY_DIR}/dialects.cpp
  PUBLIC sfi_documents sfi_worker PkgConfig::PROMETHEUS
  PRIVATE OpenSSL::Crypto PkgConfig::XXHASH SQLite::SQLite3)
