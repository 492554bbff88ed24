// Usage: main MAJOR MINOR SMS SHARED_BYTES RESERVED_BYTES CODE_ARCH THREADS
// Prints that GPU's profile and launches a block of so many threads, or prints the error.
#include <iostream>

#include "common/launch.cuh"

void kernel(int) {}

int main(int, char** arguments) {
  for (int i = 0; i < 5; ++i) attributes[i] = std::atoi(arguments[1 + i]);
  code_arch = std::atoi(arguments[6]);
  try {
    const humming::DeviceProfile gpu = humming::device_profile(0, nullptr);
    humming::Launcher{nullptr, false}.run(kernel, {dim3(1), std::atoi(arguments[7])}, 0);
    std::cout << gpu.arch << " " << gpu.sm_count << " " << gpu.shared_bytes << " " << gpu.reserved_shared_bytes;
  } catch (const std::exception& error) {
    std::cout << error.what();
  }
  return last_error != cudaSuccess;  // it would be blamed on the next caller
}
