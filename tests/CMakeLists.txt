add_library(graphkiln_fake_device STATIC emulator/fake_device.cpp)
target_include_directories(graphkiln_fake_device PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(graphkiln_fake_device PUBLIC graphkiln_plan)

# The driver, with a GPU that is emulated on the host.
add_executable(graphkiln-emulated ../src/main.cpp emulator/emulated_device.cpp emulator/threads.cpp)
target_link_libraries(graphkiln-emulated PRIVATE graphkiln_cli graphkiln_fake_device)
target_link_options(graphkiln-emulated PRIVATE -fsanitize=address)
set_target_properties(graphkiln-emulated PROPERTIES ENABLE_EXPORTS ON)
target_compile_definitions(graphkiln-emulated PRIVATE
                           HOST_COMPILER="${CMAKE_CXX_COMPILER}"
                           EMULATOR_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/emulator"
                           KERNELS_FOLDER="${PROJECT_SOURCE_DIR}/src/targets/cuda/kernels")
