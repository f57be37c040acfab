set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# A layer is a folder, and may include only the layers above it.
function(add_layer name folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(graphkiln_${name} STATIC ${sources})
  target_link_libraries(graphkiln_${name} PUBLIC ${ARGN})
endfunction()

add_layer(support support graphkiln_fmt Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(graphkiln_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(graphkiln_support PRIVATE graphkiln_xxhash)
embed_version(graphkiln_support)

add_layer(model model graphkiln_support)
target_link_libraries(graphkiln_model PRIVATE graphkiln_protozero graphkiln_zip)

add_layer(ir ir graphkiln_model)
# The reference's matmul is a plain loop, which -O2 leaves scalar.
set_source_files_properties(ir/evaluate.cpp PROPERTIES COMPILE_OPTIONS -O3)

add_layer(import_objects import graphkiln_ir)
file(GLOB_RECURSE importers CONFIGURE_DEPENDS import/ops/*.cpp)
target_sources(graphkiln_import_objects PRIVATE ${importers})
# Nothing names the files of operators: they register themselves.
add_library(graphkiln_import INTERFACE)
target_link_libraries(graphkiln_import INTERFACE $<LINK_LIBRARY:WHOLE_ARCHIVE,graphkiln_import_objects>)
add_layer(tensorflow tensorflow graphkiln_import)
target_link_libraries(graphkiln_tensorflow PRIVATE graphkiln_protozero)
add_layer(passes passes graphkiln_ir)
add_layer(kernel kernel graphkiln_ir)
add_layer(padding padding graphkiln_passes graphkiln_kernel)
add_layer(plan plan graphkiln_kernel)

add_layer(ref targets/ref graphkiln_passes)

add_layer(cpu_vectors targets/cpu/vectors graphkiln_ir)
target_link_libraries(graphkiln_cpu_vectors PRIVATE graphkiln_highway)
if(NOT CMAKE_CXX_FLAGS_RELEASE MATCHES -fsanitize)
  target_compile_options(graphkiln_cpu_vectors PRIVATE $<$<CONFIG:Release>:-O3>)
endif()
add_layer(cpu targets/cpu graphkiln_cpu_vectors graphkiln_passes graphkiln_plan)

add_layer(cuda_plan targets/cuda/plan graphkiln_plan)
add_layer(cuda_codegen targets/cuda/codegen graphkiln_passes graphkiln_cuda_plan)
file(GLOB families CONFIGURE_DEPENDS targets/cuda/codegen/*/*.cpp)
target_sources(graphkiln_cuda_codegen PRIVATE ${families})
add_layer(cuda_runtime targets/cuda/runtime graphkiln_cuda_codegen)
add_layer(cuda_libraries targets/cuda/libraries graphkiln_support)
target_compile_definitions(graphkiln_cuda_libraries PRIVATE GRAPHKILN_CUDA_ROOT="${GRAPHKILN_CUDA_ROOT}")
embed_kernel_headers(graphkiln_cuda_libraries targets/cuda/kernels)
# This layer defines open_device(). Only executables link it, so that tests can bring their own.
add_layer(cuda_driver targets/cuda/driver graphkiln_cuda_libraries graphkiln_cuda_plan)
# Each of its files uses the names of another library.
set_target_properties(graphkiln_cuda_driver PROPERTIES UNITY_BUILD OFF)
add_library(graphkiln_gpu INTERFACE)
target_link_libraries(graphkiln_gpu INTERFACE $<LINK_LIBRARY:WHOLE_ARCHIVE,graphkiln_cuda_driver>)

add_layer(program program graphkiln_tensorflow graphkiln_padding graphkiln_ref graphkiln_cpu graphkiln_cuda_runtime graphkiln_json)
add_layer(tools tools graphkiln_program)
add_layer(quantise quantise graphkiln_tools)
add_layer(generate generate graphkiln_program)
add_layer(api api graphkiln_tools graphkiln_generate)
add_layer(cli cli graphkiln_quantise graphkiln_generate graphkiln_cli11)
embed_text(graphkiln_cli kiln::cli::perf_page cli/perf_report.h cli/perf_page.html)

add_executable(graphkiln main.cpp)
target_link_libraries(graphkiln PRIVATE graphkiln_cli graphkiln_gpu)

add_library(graphkiln_shared SHARED $<TARGET_OBJECTS:graphkiln_api>)
add_library(graphkiln::graphkiln ALIAS graphkiln_shared)
target_link_libraries(graphkiln_shared PRIVATE graphkiln_tools graphkiln_generate graphkiln_gpu)
target_include_directories(graphkiln_shared INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_options(graphkiln_shared PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
set_target_properties(graphkiln_shared PROPERTIES OUTPUT_NAME graphkiln EXPORT_NAME graphkiln
                      VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

# ONNX Runtime's plugin. Python's module has it too, so that the two share one engine.
if(TARGET graphkiln_onnxruntime)
  add_layer(ort_objects ort graphkiln_api graphkiln_onnxruntime)
  add_library(graphkiln_ort MODULE $<TARGET_OBJECTS:graphkiln_ort_objects>)
  target_link_libraries(graphkiln_ort PRIVATE graphkiln_shared graphkiln_model)
  # The pool's threads outlive any session.
  target_link_options(graphkiln_ort PRIVATE LINKER:-z,nodelete)
  set_target_properties(graphkiln_ort PROPERTIES INSTALL_RPATH $ORIGIN)
endif()
