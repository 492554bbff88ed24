// A GPU on the host, for finding faults in kernel source. The headers beside this one stand in for the files of
// csrc/common that hold PTX, and follow the PTX ISA.
//
// It is as unkind as a GPU may be. Threads are fibers, and warps run in random order, each as far as it can.
// Asynchronous operations fill their destination with NaN when issued, and take effect at the wait that needs them.
// Any fault ends the process with a message.
#pragma once

#include <functional>
#include <span>

#include "common/device.h"
#include "common/types.h"
#include "quant/format.h"

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

// Four dimensions of 32-bit words.
struct CUtensorMap {
  const char* data;
  uint64_t sizes[4], strides[3];
  uint32_t box[4];
  bool swizzled;  // in lines of 128 bytes
};

namespace emulator {

using humming::FloatType, humming::Operands;

// The program that links the emulator defines these: the GPU that it stands for, and the kernels that it holds.
extern const humming::DeviceProfile kDevice;
const void* find_kernel(int codec, int tile, FloatType dtype);

inline std::span<const char> packed_weight;  // Only this may be read through a tensor map before the PDL wait.
inline std::string current_case;             // for messages
[[noreturn]] void fail(const char* fault);
inline void require(bool condition, const char* fault) {
  if (!condition) fail(fault);
}

// ---- Small floats, with subnormals and one rounding to nearest even

// NaN for the codes of e4m3 and e5m2 that are not finite.
double minifloat_value(int bits, int exponent_bits, int code);
float widen(FloatType type, uint16_t bits);
uint16_t narrow(FloatType type, double value);
uint32_t fma_pairs(FloatType type, uint32_t a, uint32_t b, uint32_t c);

// ---- Threads

void launch(dim3 blocks, int threads, int shared_bytes, int cluster, bool dependent, std::function<void()> kernel);
void sync_warp();
uint32_t shuffle(uint32_t value, int source_lane);
void sync_block();
void sync_named(int barrier, int threads);
void arrive_named(int barrier, int threads);
void sync_cluster();
void pdl_wait();
void require_pdl_wait();

// ---- Shared memory. An address has its block's rank in the top byte.

uint32_t shared_base();
uint32_t in_cta(uint32_t address, int rank);
char* shared(uint32_t address, int bytes, int alignment);  // of this block only

void copy_async(uint32_t to, const void* from, int bytes, bool zeros);
void cp_async_commit();
void cp_async_wait(int pending);

void init_barrier(uint32_t barrier, int arrivals);
void arrive(uint32_t barrier, int expected_bytes);
void expect_tx(uint32_t barrier, int bytes);
void arrive_remote(uint32_t barrier);
void cp_async_arrive(uint32_t barrier);
void wait_for_phase(uint32_t barrier, int parity);
bool is_phase_done(uint32_t barrier, int parity);
void write_async(uint32_t to, const void* from, int bytes, uint32_t barrier);
void tma_load(uint32_t to, const CUtensorMap& map, int y, int z, int w, uint32_t barrier);
void tma_store(const CUtensorMap& map, int y, int z, int w, uint32_t from);
void tma_store_commit();
void tma_store_wait(int pending);

// ---- Tensor cores

void ldmatrix(uint32_t* to, int count, uint32_t from);
void mma(Operands type, void* sums, const uint32_t* a, const uint32_t* b);
void mma_block_scaled(Operands type, void* sums, const uint32_t* a, const uint32_t* b, uint32_t a_scales,
                      uint32_t b_scales);
// A is in the registers `a`, or else has a descriptor.
void wgmma(Operands type, int tokens, void* sums, const uint32_t* a, uint64_t a_descriptor, uint64_t b_descriptor,
           bool add);
void wgmma_commit();
void wgmma_wait(int pending);

}  // namespace emulator
