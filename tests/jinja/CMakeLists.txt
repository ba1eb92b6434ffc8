add_executable(sfi_render render.cpp)
target_link_libraries(sfi_render PRIVATE sfi_text)
