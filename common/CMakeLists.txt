sfi_library(common
  PUBLIC CURL::libcurl fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE Iconv::Iconv OpenSSL::Crypto spdlog::spdlog)
