sfi_library(text PUBLIC sfi_common PRIVATE PkgConfig::PCRE2 PkgConfig::UTF8PROC Boost::headers xgrammar)

# These files share short local names, so they cannot be compiled as one.
file(GLOB jinja_sources jinja/*.cpp)
set_source_files_properties(${jinja_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
