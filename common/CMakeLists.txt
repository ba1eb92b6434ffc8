sfi_library(common
  SOURCES files.cpp json.cpp log.cpp machine.cpp progress.cpp sha256.cpp sizes.cpp text_file.cpp
          utf8.cpp web_request.cpp
  PUBLIC CURL::libcurl fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE Iconv::Iconv OpenSSL::Crypto spdlog::spdlog)
