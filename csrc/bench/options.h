// The command line. Every mistake throws std::invalid_argument, with one line that says what is accepted.
#pragma once

#include <string>
#include <vector>

#include "planner/plan.h"

namespace humming::bench {

enum class Kind { kGemm, kExperts, kMoe, kQuantize, kRepack };

// One operation on one weight, at any number of tokens.
struct Workload {
  Kind kind;
  std::string name;
  Format format;
  int n, k;            // for kMoe, the intermediate and the hidden size
  int experts, top_k;  // 0 and 1 without routing
};

struct Options {
  std::vector<Workload> workloads;
  std::vector<int> tokens;
  int64_t plan;
  bool on_cpu;
  int peak_gbps, peak_tflops;  // or 0
};

extern const char kUsage[];

Options parse_options(const std::vector<std::string>& arguments);

// Reads the names of QuantConfig.parse, and chooses scale types and folding as Linear.from_float does.
Format parse_format(const std::string& name, FloatType dtype);

std::vector<std::string> split(const std::string& text, char separator);

}  // namespace humming::bench
