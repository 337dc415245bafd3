# Defines farleaf::farleaf, the shared library, and farleaf::static.

if(NOT TARGET farleaf::farleaf)
  get_filename_component(_farleaf_lib "${CMAKE_CURRENT_LIST_DIR}/../.." REALPATH)
  get_filename_component(_farleaf_include "${_farleaf_lib}/@LIB_TO_INCLUDE@" ABSOLUTE)

  add_library(farleaf::farleaf SHARED IMPORTED)
  set_target_properties(farleaf::farleaf PROPERTIES
    IMPORTED_LOCATION "${_farleaf_lib}/libfarleaf.so.@VERSION@"
    IMPORTED_SONAME libfarleaf.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${_farleaf_include}")

  add_library(farleaf::static STATIC IMPORTED)
  set_target_properties(farleaf::static PROPERTIES
    IMPORTED_LOCATION "${_farleaf_lib}/libfarleaf.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_farleaf_include}"
    INTERFACE_LINK_LIBRARIES "pthread;dl;m;rt;util")

  unset(_farleaf_lib)
  unset(_farleaf_include)
endif()
