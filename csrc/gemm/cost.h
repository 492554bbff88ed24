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
  float memory_rate = 20.1;  // bytes per cycle and SM
  float weight_rate = 38.1;  // that one SM can take in
  float intake_rate = 189;   // of weights and activations together
  float x_rate = 281;
  float shared_rate = 139;  // at which shared memory is written and read
  float memory_latency = 1490;
  float l2_latency = 882;
  float memory_start = 2700;

  // A fragment on one of the SM's four schedulers, beside its decoding: when other warps fill the gaps, and alone.
  float wgmma_shared = 18.4;
  float wgmma_shared_per_token = 0.281;
  float wgmma_alone = 26.3;
  float wgmma_alone_per_token = 0.144;
  float own_barriers = 22.3;  // added alone, if the activations have them
  float mma_shared = 6.34;
  float mma_shared_per_token = 1.12;
  float mma_alone = 34.5;
  float mma_alone_per_token = 1.53;
  float per_instruction = 0.567;  // of decoding
  float per_byte = 0.000822;      // at the power limit, every byte moved slows the clock
  float evening_out = 0.335;      // how far handing out blocks as others end levels the SMs
  float piling_up = 0.865;        // blocks that an SM takes beyond its share, plus a half
  float piling_up_alone = 0.616;  // if its share is one

  float store_rate = 118;  // outputs per cycle
  float per_k_group = 172;
  float per_exchanged_sum = 0.271;

  float start = 2570;
  float cold_start = 2740;  // if the previous launch leaves no room
  float mma_start = 3240;
  float next_wave = 5730;
  float multicast_start = 1130;
  float cluster_start = 774;

  // Under 8-bit activations.
  float byte_wgmma_shared = 22.1;
  float promotion_per_token = 0.327;
  float group_promotion_per_token = 0.505;
  float promotion_wait = 27.3;
  float upright_per_token = 0.71;
  float upright_narrow = 0.07;  // added for a tile of 64 rows
  float upright_alone = 145;
  float upright_store_rate = 72.8;
  float byte_piling_up = 0.869;  // behind a quantizer, which lets blocks in early
  float quantizing_launch = 3470;
  float quantizing_per_token = 1250;  // in a block that does it itself
  float quantizing_per_step = 42.9;
  float quantizing_exposed = 0.638;  // how much of that delays the streaming of weights

  // Of experts.
  float gathering_per_token = 0.334;
  float expert_streams = 0.562;  // the slowing of memory by small stages
  float expert_piling_up = 0.576;
  float expert_wide_start = 8910;  // such a block shares its SM with no other launch
  float per_expert_tile = 446;
};

Cost estimate_cost(const Launch& launch, const GemmShape& shape, const DeviceProfile& device,
                   const CostModel& model = {});

}  // namespace humming
