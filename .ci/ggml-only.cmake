# Read by llama-cpp-python's build, in place of all of llama.cpp. ggml gets the settings that llama.cpp gives it.
set(BUILD_SHARED_LIBS ON)
set(GGML_LLAMAFILE_DEFAULT ON)
set(CMAKE_INSTALL_LIBDIR llama_cpp/lib)
set(CMAKE_INSTALL_INCLUDEDIR llama_cpp/include)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
add_subdirectory(vendor/llama.cpp/ggml)
