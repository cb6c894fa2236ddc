# On its own, this builds the example:  cmake -B build && cmake --build build
# In your project:                      add_subdirectory(THIS_FOLDER)
#                                       target_link_libraries(YOUR_TARGET PRIVATE hybrid::@NAME@)
cmake_minimum_required(VERSION 3.15)
project(hybrid_@NAME@ C)

add_library(hybrid::@NAME@ STATIC IMPORTED GLOBAL)
set_target_properties(hybrid::@NAME@ PROPERTIES IMPORTED_LOCATION "${CMAKE_CURRENT_SOURCE_DIR}/lib@NAME@.a")
if(MSVC)
  target_include_directories(hybrid::@NAME@ INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
else() # only for #include "...", so that a model named `features` or `time` hides no header of the system
  target_compile_options(hybrid::@NAME@ INTERFACE "-iquote${CMAKE_CURRENT_SOURCE_DIR}")
endif()
if(UNIX)
  target_link_libraries(hybrid::@NAME@ INTERFACE m pthread)
endif()

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  add_executable(example example.c)
  target_link_libraries(example PRIVATE hybrid::@NAME@)
endif()
