sfi_library(documents
  PUBLIC sfi_common
  PRIVATE PkgConfig::GUMBO PkgConfig::LIBZIP PkgConfig::UTF8PROC pugixml::pugixml)
