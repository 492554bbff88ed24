// From a workload to the jobs that are checked and timed.
#pragma once

#include "bench/data.h"
#include "bench/device.h"
#include "bench/options.h"

namespace humming::bench {

// Jobs on a device, with their memory.
struct Staged {
  std::vector<Job> jobs;
  std::vector<Memory> memory;
  char* result;  // of the first job
  size_t result_bytes;
  double bytes, flops;  // that a job cannot do without
  std::string label;    // the plans, and a warning if the operands are too small to leave L2
};

class Case {
 public:
  explicit Case(const Workload& work);

  // Stages the given tokens of a batch of `m`. With `rotate`, there are enough jobs and copies for a timing.
  Staged stage(Device& device, int m, const std::vector<int>& tokens, bool rotate) const;

  const Workload work;

 private:
  // One packed weight, or one for each expert: | all packed tiles | all tables |
  struct Stack {
    PackedWeight first;
    Bytes packed;
    size_t tables_at, standard_bytes;
  };

  class Stager;

  Stack make_stack(int n, int k) const;

  std::vector<Stack> stacks_;
};

}  // namespace humming::bench
