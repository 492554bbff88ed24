// Stands in for csrc/common/wgmma.cuh.
#pragma once

#include "common/ptx.cuh"

namespace humming::ptx {

using emulator::wgmma_commit;

inline uint32_t descriptor_address(uint32_t address) { return address / 16 % (1 << 14); }

// The 128-byte swizzle, 1024 bytes from eight lines to the next eight, and the start. Both count 16 bytes.
inline uint64_t swizzled_descriptor(uint32_t unit) { return 1ull << 62 | 64ull << 32 | unit; }

// No swizzle, and 128 bytes from a matrix to the next along k.
inline uint64_t plain_descriptor(uint32_t unit) { return 64ull << 32 | 8 << 16 | unit; }

inline void wgmma_fence() { emulator::sync_warp(); }
void fence_operand(auto&) {}

template <int kPending>
void wgmma_wait() {
  emulator::wgmma_wait(kPending);
}

template <int kRegisters>
void setmaxnreg_dec() {}

template <int kRegisters>
void setmaxnreg_inc() {}

template <int kTokens>
struct Wgmma {
  template <Operands kType>
  static void run_rs(void* acc, uint32_t (&a)[4], uint64_t b, int add) {
    emulator::wgmma(kType, kTokens, acc, a, 0, b, add);
  }

  static void run_ss(void* acc, uint64_t a, uint64_t b, int add) {
    emulator::wgmma(Operands::kE4m3, kTokens, acc, nullptr, a, b, add);
  }
};

}  // namespace humming::ptx
