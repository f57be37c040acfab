find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

set(CMAKE_UNITY_BUILD OFF)  # nanobind's own files are not written for it.
file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
# The stable ABI takes effect in a wheel for Python 3.12 or later, which nanobind needs for it.
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN graphkiln ${sources})
target_include_directories(_core PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(_core PRIVATE graphkiln_cli graphkiln_gpu graphkiln_dlpack)

if(TARGET graphkiln_ort_objects)
  target_link_libraries(_core PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,graphkiln_ort_objects>)
endif()

if(SKBUILD)
  install(TARGETS _core DESTINATION graphkiln)
  include(${PROJECT_SOURCE_DIR}/cmake/Licences.cmake)
else()
  # The package can be imported from bin/python.
  set(package ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/python/graphkiln)
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/graphkiln graphkiln/*.py)
  foreach(module IN LISTS modules)
    cmake_path(GET module PARENT_PATH folder)
    file(MAKE_DIRECTORY ${package}/${folder})
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/graphkiln/${module} ${package}/${module} SYMBOLIC)
  endforeach()
endif()
