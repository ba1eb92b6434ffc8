# sfi_embed(VARIABLE FILE...) sets VARIABLE to a source that defines embedded_file() of
# coordinator/api/routes/embedded.h over those text files.
function(sfi_embed variable)
  foreach(file IN LISTS ARGN)
    file(READ ${file} text)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
    string(APPEND cases "  if (path == \"${file}\") return R\"embedded(${text})embedded\";\n")
  endforeach()
  set(source ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)
  file(CONFIGURE OUTPUT ${source} @ONLY CONTENT [[
#include "coordinator/api/routes/embedded.h"
// NOLINTBEGIN
std::optional<std::string_view> sfi::embedded_file(std::string_view path) {
@cases@  return std::nullopt;
}
// NOLINTEND
]])
  set(${variable} ${source} PARENT_SCOPE)
endfunction()
