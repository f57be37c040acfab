# The driver, the library with its headers, and what find_package and pkg-config need to find them.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/graphkiln)
install(TARGETS graphkiln)
install(TARGETS graphkiln_shared EXPORT graphkiln INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
if(TARGET graphkiln_ort)
  install(TARGETS graphkiln_ort DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT graphkiln NAMESPACE graphkiln:: FILE graphkiln-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(graphkiln-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/graphkiln-config-version.cmake DESTINATION ${package_folder})

# Its paths start from the file itself, so that the prefix can be chosen or moved later.
file(RELATIVE_PATH to_headers ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT graphkiln.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${pcfiledir}/@to_headers@

Name: graphkiln
Description: A graph compiler and inference engine for ONNX models
Version: @PROJECT_VERSION@
Libs: -L${libdir} -lgraphkiln
Cflags: -I${includedir}
]])
install(FILES ${PROJECT_BINARY_DIR}/graphkiln.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
