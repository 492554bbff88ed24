# Enables CUDA and defines how Humming's kernels are compiled.
set(CMAKE_CUDA_ARCHITECTURES OFF)  # CMake does not know the family suffix, so the flags are spelled out below
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

# Another version of nvcc may spill a register somewhere. That must not keep a user from installing.
option(HUMMING_STRICT "Fail the build if a kernel spills registers or its wgmmas are serialized" OFF)

# humming_cuda_target(<target> <architecture>...) gives each architecture machine code, and reports slow code.
# One such as 75-ptx gets only PTX, which the driver compiles for any later GPU.
function(humming_cuda_target target)
  # Warning 128 is about loops that some instance of a template never reaches.
  set(flags -O3 --expt-relaxed-constexpr -diag-suppress=128 -Xfatbin=-compress-all -Xptxas=-v)
  # This takes a quarter off the library's size. Every driver that runs CUDA 13 can read it, but older ones may not.
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
    list(APPEND flags --compress-mode=size)
  endif()
  foreach(arch IN LISTS ARGN)
    if(arch MATCHES "^([0-9]+)-ptx$")
      list(APPEND flags "-gencode=arch=compute_${CMAKE_MATCH_1},code=compute_${CMAKE_MATCH_1}")
    else()
      list(APPEND flags "-gencode=arch=compute_${arch},code=sm_${arch}")
    endif()
    # The newest family also carries PTX, for GPUs that come after it. They lack its suffix's instructions.
    if(arch MATCHES "^120[af]?$")
      list(APPEND flags -gencode=arch=compute_120,code=compute_120)
    endif()
  endforeach()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
  target_link_libraries(${target} PUBLIC CUDA::cudart_static)

  # ccache replays the compiler's messages, so a cached object is checked like a new one.
  set(severity warning)
  if(HUMMING_STRICT)
    set(severity error)
  endif()
  set(launcher sh "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/check_ptxas.sh" ${severity} ${CMAKE_CXX_COMPILER_LAUNCHER})
  set_target_properties(${target} PROPERTIES CUDA_COMPILER_LAUNCHER "${launcher}")
endfunction()
