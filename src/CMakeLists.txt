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
