// The planner's estimate of a launch's time. It only has to rank launches of the same product.
#pragma once

#include "gemm/plan.h"

namespace humming {

// In microseconds. Loads overlap with arithmetic, and memory with everything.
struct Cost {
  float memory;      // reading the weights from DRAM
  float loads;       // bringing weights and activations from L2 into the busiest SM
  float arithmetic;  // decoding and multiplying there
  float epilogue;    // adding up a split, and storing
  float start;       // launching and filling the rings

  float total_us() const;
};

// In cycles of an SM, fitted to an H200's timings of forced plans: benchmarks/fit.py rewrites these values. Other GPUs
// use the same ones with their own SM count and memory, which ranks their launches but does not predict their times.
struct CostModel {
  float memory_rate = 19.8;  // bytes per cycle and SM
  float weight_rate = 38;    // that one SM can take in
  float intake_rate = 73.5;  // of weights and activations together
  float x_rate = 300;
  float memory_latency = 1620;
  float l2_latency = 1040;
  float memory_start = 3100;

  // A fragment on one of the SM's four schedulers, beside its decoding: when other warps fill the gaps, and alone.
  float wgmma_shared = 16;
  float wgmma_shared_per_token = 0.289;
  float wgmma_alone = 24.4;
  float wgmma_alone_per_token = 0.334;
  float mma_shared = 6.34;
  float mma_shared_per_token = 1.12;
  float mma_alone = 34.5;
  float mma_alone_per_token = 1.53;
  float per_instruction = 0.674;  // of decoding
  float per_byte = 0.0012;        // at the power limit, every byte moved slows the clock
  float evening_out = 0.373;      // how far handing out blocks as others end levels the SMs
  float piling_up = 0.821;        // blocks that an SM takes beyond its share, plus a half
  float piling_up_alone = 0.548;  // if its share is one

  float store_rate = 103;  // outputs per cycle
  float per_k_group = 34.5;
  float per_exchanged_sum = 0.244;

  float start = 3140;
  float cold_start = 3800;  // if the previous launch leaves no room
  float mma_start = 3240;
  float next_wave = 6020;
  float multicast_start = 1040;
  float cluster_start = 362;

  // Under 8-bit activations.
  float byte_wgmma_shared = 27.2;
  float promotion_per_token = 0.257;
  float group_promotion_per_token = 0.385;
  float promotion_wait = 25.6;
  float upright_per_token = 0.613;
  float upright_narrow = 0.0742;  // added for a tile of 64 rows, whose operands fill shared memory's bandwidth
  float upright_alone = 156;
  float upright_store_rate = 56.3;
  float byte_piling_up = 0.765;  // behind a quantizer, which lets blocks in early
  float quantizing_launch = 3680;
  float quantizing_per_token = 1840;  // in a block that does it itself
  float quantizing_per_step = 34.6;
  float quantizing_exposed = 0.708;  // how much of that delays the streaming of weights

  // Of experts.
  float gathering_per_token = 0.688;
  float expert_streams = 0.126;  // the slowing of memory by small stages
  float expert_piling_up = 1.13;
  float per_expert_tile = 908;
};

Cost estimate_cost(const Launch& launch, const GemmShape& shape, const DeviceProfile& device,
                   const CostModel& model = {});

}  // namespace humming
