# For building without root: see docs/building.md.
name: sfi
channels:
  - conda-forge
dependencies:
  - c-compiler
  - cxx-compiler
  - cmake>=3.25
  - ninja
  - pkg-config
  - openmpi>=4.1
  - ucx
  - libhwy
  - libboost-devel>=1.81
  - nlohmann_json
  - pcre2
  - libutf8proc
  - libcurl
  - openssl
  - cli11
  - fmt
  - spdlog>=1.15  # older builds carry their own fmt
  - sqlite
  - prometheus-cpp
  - xxhash
  - libiconv
  - libgumbo
  - libzip
  - pugixml
  - poppler
  # For the tests.
  - gtest
  - gmock
  - simde
  - python=3.11
  - git
  - qpdf
  - socat
