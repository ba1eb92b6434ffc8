#pragma once

#include <vector>

#include "kernels/cpu/tuned.h"

namespace sfi::cpu {

// Device::mix_experts over `linear`. Rows are grouped by expert, so that each chosen expert is read
// once and the others not at all. It keeps its memory between calls.
class ExpertMixer {
 public:
  void mix(const Context& context, const ExpertArgs& args);

 private:
  struct Choice {
    int32_t expert;
    float weight;
    int64_t place;  // among all choices, in order of expert and then of row
  };

  // What a thread needs to run an expert by itself.
  struct Solo {
    Threads threads{1};
    Scratch shared;
  };

  void choose(const Context& context, const ExpertArgs& args);
  void group(int64_t num_experts);
  void run_chosen(const Context& context, const ExpertArgs& args);
  void run_expert(const Context& context, const Experts& experts, int32_t expert) const;
  int64_t num_rows_of(int32_t expert) const {
    return first_places_[expert + 1] - first_places_[expert];
  }

  std::vector<Choice> choices_;        // [row][chosen], best first
  std::vector<int64_t> first_places_;  // [experts + 1]
  std::vector<Solo> solos_;
  Scratch memory_;  // holds all of the following
  Rows logits_;     // [row][expert]
  Rows placed_;     // [place][hidden]: an expert's input, and then its output
  Rows inner_;      // [place][inner], twice as wide unless the gating is SiLU
};

}  // namespace sfi::cpu
