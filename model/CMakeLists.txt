file(GLOB family_sources CONFIGURE_DEPENDS families/*.cpp)
sfi_library(model
  SOURCES
    added_tokens.cpp bpe.cpp chat_template.cpp checkpoint.cpp config.cpp generation_config.cpp
    hub.cpp hub_client.cpp int8_weights.cpp key_factors.cpp nfc.cpp outline.cpp parameter_counts.cpp
    partial_blob.cpp pre_tokenizer.cpp rotary.cpp safetensors.cpp tensor_names.cpp tensor_table.cpp
    tokenizer.cpp tokenizer_config.cpp weights.cpp
    ${family_sources}
    jinja/access.cpp jinja/arithmetic.cpp jinja/budget.cpp jinja/builtin.cpp jinja/comparison.cpp
    jinja/container_methods.cpp jinja/cursor.cpp jinja/dict.cpp jinja/expression_parser.cpp
    jinja/expressions.cpp jinja/format.cpp jinja/format_field.cpp jinja/from_json.cpp
    jinja/globals.cpp jinja/json.cpp jinja/lexer.cpp jinja/list.cpp jinja/list_filters.cpp
    jinja/loop.cpp jinja/names.cpp jinja/object.cpp jinja/parser.cpp jinja/print.cpp
    jinja/statements.cpp jinja/strings.cpp jinja/template.cpp jinja/text.cpp jinja/text_filters.cpp
    jinja/text_methods.cpp jinja/unicode.cpp jinja/value.cpp jinja/value_filters.cpp
    jinja/value_tests.cpp
  PUBLIC sfi_common
  PRIVATE OpenMP::OpenMP_CXX PkgConfig::PCRE2 PkgConfig::UTF8PROC)
# These share short local names, and include little.
file(GLOB jinja_sources jinja/*.cpp)
set_source_files_properties(${jinja_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
