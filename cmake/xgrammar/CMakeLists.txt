# xgrammar has no Debian or conda-forge package with headers, so its source release is built here.
# Its own CMake files are not used, since they insist on the Python bindings.

set(SFI_XGRAMMAR_ARCHIVE
  https://files.pythonhosted.org/packages/3a/2f/5bf8e8fa6619cff534932f79b0abc81a417d354bc5093252c1a6081d0a93/xgrammar-0.2.9.tar.gz
  CACHE STRING "The address or absolute path of xgrammar-0.2.9.tar.gz")
include(FetchContent)
FetchContent_Declare(xgrammar URL ${SFI_XGRAMMAR_ARCHIVE} SOURCE_SUBDIR none
  URL_HASH SHA256=87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90)
FetchContent_MakeAvailable(xgrammar)
set(root ${xgrammar_SOURCE_DIR})

# Adds `code` before `line`, once.
function(mend file line code)
  file(READ ${root}/cpp/${file} text)
  string(FIND "${text}" "${code}" found)
  if(found EQUAL -1)
    string(FIND "${text}" "${line}" found)
    if(found EQUAL -1)
      message(FATAL_ERROR "xgrammar's ${file} no longer has: ${line}")
    endif()
    string(REPLACE "${line}" "${code} ${line}" text "${text}")
    file(WRITE ${root}/cpp/${file} "${text}")
  endif()
endfunction()
# Three of its automata match too much: (ab*)? matches "b", (ab*|c){2,} matches "ccb", and
# a{1,200}|b{1,200} matches "ab". tests/e2e/test_grammars.py holds them to Python's.
mend(fsm.cc "fsm.AddEpsilonEdge(start_, ends_.front());" [[
  FSMWithStartEnd optional = Copy();
  const int entry = optional.AddState();
  optional.GetFsm().AddEpsilonEdge(entry, start_);
  optional.SetStartState(entry);
  optional.AddEndState(entry);
  return optional;]])
mend(fsm_builder.cc "// Handling {n,}" [[
  if (!has_upper_bound) {
    std::vector<FSMWithStartEnd> parts(state.lower_bound, child);
    parts.push_back(child.Star());
    return ResultOk(FSMWithStartEnd::Concat(parts));
  }]])
mend(fsm_builder.cc "if (is_large_repeat && builder != nullptr) {" "is_large_repeat = false;")
# A grammar can force text without end, or take any time over one token.
mend(grammar_matcher.cc "result += static_cast<uint8_t>(next_char);" "if (result.size() == 256) break;")
mend(earley_parser.cc "tmp_process_state_queue_.pop();" "void CheckDeadline(); CheckDeadline();")

if(SFI_SANITIZE)  # it is not instrumented, so the release build's objects serve from the cache
  set(CMAKE_CXX_FLAGS "")
endif()
set(CMAKE_CXX_FLAGS_RELEASE "")

file(GLOB sources ${root}/cpp/*.cc ${root}/cpp/support/*.cc ${root}/cpp/converter_ext/*.cc)
add_library(xgrammar STATIC ${sources})
set_target_properties(xgrammar PROPERTIES
  CXX_STANDARD 17 UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF)
target_include_directories(xgrammar SYSTEM
  PUBLIC ${root}/include ${root}/3rdparty/dlpack/include PRIVATE ${root}/3rdparty/picojson)
target_compile_options(xgrammar PRIVATE -O2 -w)
target_compile_definitions(xgrammar PRIVATE
  NDEBUG XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0 XGRAMMAR_LOG_CUSTOMIZE=1)
install(FILES ${root}/LICENSE ${root}/NOTICE DESTINATION share/doc/sfi/xgrammar COMPONENT main)
