// Prints the size of a cluster on several streams in turn, each with how often the runtime was asked about that stream.
#include <iostream>

#include "common/launch.cuh"

int main() {
  default_stream.most_cluster_ctas = 4;
  MockStream small{2}, large{16}, failing{0}, captured{1, true};
  const auto print = [](cudaStream_t stream) {
    std::cout << humming::most_cluster_ctas(nullptr, 0, {90, 132, 228 * 1024, 1024}, stream) << " ";
    std::cout << mock(stream).queries << ",";
  };
  for (MockStream* stream : {&small, &large, &small, &failing, &captured}) print(stream);
  captured.is_capturing = false;
  print(&captured);
  return last_error != cudaSuccess;
}
