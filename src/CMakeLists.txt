# A layer is a folder, and may include only the layers above it.
function(add_layer name folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(graphkiln_${name} STATIC ${sources})
  target_link_libraries(graphkiln_${name} PUBLIC ${ARGN})
endfunction()

add_layer(support support fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(graphkiln_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(graphkiln_support SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})

add_layer(model model graphkiln_support)
target_include_directories(graphkiln_model SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})

add_layer(ir ir graphkiln_model)
# The reference's matmul is a plain loop, which -O2 leaves scalar.
set_source_files_properties(ir/evaluate.cpp PROPERTIES COMPILE_OPTIONS -O3)

add_layer(import import graphkiln_ir)
add_layer(passes passes graphkiln_ir)
add_layer(kernel kernel graphkiln_ir)
add_layer(plan plan graphkiln_ir)

add_layer(ref targets/ref graphkiln_passes)

add_layer(cuda_codegen targets/cuda/codegen graphkiln_passes graphkiln_kernel graphkiln_plan)
add_layer(cuda_runtime targets/cuda/runtime graphkiln_cuda_codegen)
add_layer(cuda_libraries targets/cuda/libraries graphkiln_support)
target_compile_definitions(graphkiln_cuda_libraries PRIVATE GRAPHKILN_CUDA_ROOT="${GRAPHKILN_CUDA_ROOT}")
embed_kernel_headers(graphkiln_cuda_libraries targets/cuda/kernels)
# This layer defines open_device(). Only executables link it, so that tests can bring their own.
add_layer(cuda_driver targets/cuda/driver graphkiln_cuda_libraries graphkiln_plan)
add_library(graphkiln_gpu INTERFACE)
target_link_libraries(graphkiln_gpu INTERFACE $<LINK_LIBRARY:WHOLE_ARCHIVE,graphkiln_cuda_driver>)

add_layer(program program graphkiln_import graphkiln_ref graphkiln_cuda_runtime)
add_layer(tools tools graphkiln_program nlohmann_json::nlohmann_json)
add_layer(cli cli graphkiln_tools CLI11::CLI11)
embed_version(graphkiln_cli)

add_executable(graphkiln main.cpp)
target_link_libraries(graphkiln PRIVATE graphkiln_cli graphkiln_gpu)
