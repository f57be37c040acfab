# A wheel holds the code of the libraries that were downloaded, so it carries their licences too.

function(install_licences name)
  file(GLOB files LIST_DIRECTORIES false ${ARGN})
  install(FILES ${files} DESTINATION ${SKBUILD_METADATA_DIR}/licenses/${name})
endfunction()

file(GLOB packages ${PROJECT_BINARY_DIR}/downloads/*)
foreach(root IN LISTS packages)
  # A conda package keeps its licence in an archive of its own.
  file(GLOB info ${root}/info-*.tar.*)
  if(info)
    file(ARCHIVE_EXTRACT INPUT ${info} DESTINATION ${root})
  endif()
  string(REGEX REPLACE "^.*/|-[0-9a-f]+$" "" name ${root})
  install_licences(${name} ${root}/info/licenses/* ${root}/usr/share/doc/*/copyright ${root}/*/LICENSE)
endforeach()
install_licences(nanobind ${nanobind_ROOT}/../../nanobind-*.dist-info/licenses/*)
