cmake_minimum_required(VERSION 3.25)
project(graphkiln VERSION 0.1.0 LANGUAGES CXX)

option(GRAPHKILN_TESTS "Build the tests" ON)
option(GRAPHKILN_WERROR "Treat warnings as errors" OFF)
set(GRAPHKILN_CUDA_ROOT "" CACHE PATH "One more place to look for NVRTC and cuBLASLt at run time")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_compile_options(-Wall -Wextra -Wno-sign-compare -Wno-missing-field-initializers
                    $<$<BOOL:${GRAPHKILN_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # g++ 12 and 13 raise these inside std::string, std::vector and std::optional, wrongly.
  add_compile_options(-Wno-restrict -Wno-maybe-uninitialized)
endif()

find_package(Threads REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_reader.hpp REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

include(cmake/Embed.cmake)
add_subdirectory(src)
if(GRAPHKILN_TESTS)
  add_subdirectory(tests)
endif()
