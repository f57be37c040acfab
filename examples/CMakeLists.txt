# A project of its own, against an installed Graphkiln:
#
#   cmake -S examples -B /tmp/examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build /tmp/examples

cmake_minimum_required(VERSION 3.25)
project(graphkiln_examples LANGUAGES C CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(graphkiln REQUIRED)

add_executable(embeddings-cpp embeddings.cpp)
target_link_libraries(embeddings-cpp PRIVATE graphkiln::graphkiln)

add_executable(embeddings-c embeddings.c)
target_link_libraries(embeddings-c PRIVATE graphkiln::graphkiln m)
