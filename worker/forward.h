#pragma once

#include <array>
#include <optional>
#include <vector>

#include "kernels/device_array.h"
#include "model/weights.h"
#include "worker/decoding/sampler.h"

namespace sfi {

// The model's forward pass, except attention, on the rows of this rank's group. Both kinds of step
// call:
//
//   prepare; embed; for each layer { project; rotate; (attend); finish_layer }; sample;
//   read_samples
//
// Only `prepare` and `score` allocate or upload. Only `score` and the reads wait for the device.
//
// In a group, each member adds its part of a layer's output to its copy of the rows, times the
// group's size. The members' average is then the rows plus all parts, so no kernel knows of groups.
class Forward {
 public:
  struct Input {
    std::vector<Token> tokens;
    std::vector<int32_t> positions;  // of the rows that this member attends for
    std::vector<SampleRow> samples;
    std::vector<LogitEdit> edits;
    std::vector<uint32_t> masks;
    int64_t first_own_row = 0;         // of those that `positions` is for
    std::vector<int64_t> sample_rows;  // in order; if empty, the last rows sample
  };

  // `config` and `weights` are this member's share. Only the first `num_tokens` ids are sampled.
  Forward(Device& device, Group& group, const ModelConfig& config, const HostWeights& weights,
          int64_t num_tokens);

  const ModelConfig& config() const { return config_; }

  void prepare(const Input& input);
  // The same for any inputs of as many rows for which the calls below queue the same operations.
  int64_t key() const { return sampler_.key(); }
  void embed();
  void project(int layer);
  // Applies RoPE to `kv_offsets.size()` own rows from `first_row` on, and writes their queries and
  // KV.
  void rotate(int layer, int64_t first_row, DeviceSpan<float> queries, const KvRows& kv,
              DeviceSpan<const int64_t> kv_offsets);
  // `partials` is the own rows' attention over the whole context.
  void finish_layer(int layer, DeviceSpan<float> partials);
  void sample();
  std::vector<Sampled> read_samples() { return sampler_.read(); }
  // Downloads the logits from which sample `index` was drawn. Every member must call it.
  std::vector<float> read_logits(int64_t index);
  // Returns the log-probability of each row's given token. Call it after the last layer.
  std::vector<Sampled> score(int64_t first_row, std::span<const SampleRow> rows);

 private:
  struct Mlp {
    std::array<Projection, 2> gate_up;
    Projection down;
  };

  struct Layer {
    Norm attention_norm;
    std::array<Projection, 3> query_key_value;
    std::optional<Norm> query_norm, key_norm;
    Projection output;
    Norm mlp_norm;
    std::optional<Mlp> mlp;
    std::optional<Experts> experts;
  };

  Norm load_norm(const HostWeight& scale);
  Experts load_experts(const HostWeights& weights, int layer);
  Layer load_layer(const HostWeights& weights, int layer);
  void feed_forward(int layer, float scale);
  void unembed(const Rows& rows, const Rows& logits);

  Device& device_;
  Group& group_;
  ModelConfig config_;
  const float members_ = static_cast<float>(group_.size());
  Sampler sampler_, scorer_;
  Weight embedding_;
  std::vector<Layer> layers_;
  int64_t inner_size_ = 0;  // of the widest MLP that is not an expert
  Norm final_norm_;
  Projection unembedding_;

  DeviceArray<double> frequencies_{device_};
  DeviceArray<float> key_factors_{device_};  // [layer][KV head][head_dim / 2], for int8
  DeviceArray<Token> tokens_{device_};
  DeviceArray<int32_t> positions_{device_};
  DeviceArray<KvMove> sample_moves_{device_};  // to `sampled_rows_`, if those are a copy
  DeviceArray<float> scored_logits_{device_};
  DeviceArray<float> activations_{device_};  // the memory behind the Rows below
  Rows turns_, hidden_, projected_, inner_, logits_;
  Rows own_rows_, sampled_rows_;  // within `hidden_`
};

}  // namespace sfi
