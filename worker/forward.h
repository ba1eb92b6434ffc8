#pragma once

#include <optional>
#include <vector>

#include "kernels/device_array.h"
#include "model/weights.h"
#include "worker/block_moves.h"
#include "worker/decoding/sampler.h"
#include "worker/layer_weights.h"

namespace sfi {

// The model's forward pass, except its mixers, on the rows of this rank's group. Both kinds of step
// call:
//
//   prepare; embed; for each layer { project; (rotate and attend, or mix with a state);
//   finish_layer }; sample; read_samples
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
  // All that one layer hands to the next.
  const Rows& hidden() const { return hidden_; }
  // Returns the own rows' inputs to the layer's mixer, which last until the layer is finished.
  Rows project(int layer);
  // What all rotations in a layer have in common.
  RotateArgs rotation(int layer) const;
  const DeltaWeights& delta_weights(int layer) const { return layers_[layer].delta.value(); }
  // Applies RoPE to `kv_offsets.size()` own rows from `first_row` on, and writes their queries and
  // KV.
  void rotate(int layer, int64_t first_row, DeviceSpan<float> queries, const KvRows& kv,
              DeviceSpan<const int64_t> kv_offsets);
  // The floats of a row that the layer's mixer puts out. For attention, those are a partial result.
  int64_t mixed_size(Mixer mixer) const {
    return mixer == Mixer::delta ? config_.delta.output_size() : partial_size(config_.heads);
  }
  // `mixed` is what the mixer made of the own rows, over the whole context. It may be changed.
  void finish_layer(int layer, DeviceSpan<float> mixed);
  void sample();
  std::vector<Sampled> read_samples() { return sampler_.read(); }
  // Downloads the logits from which sample `index` was drawn. Every member must call it.
  std::vector<float> read_logits(int64_t index);
  // Returns the log-probability of each row's given token. Call it after the last layer.
  std::vector<Sampled> score(int64_t first_row, std::span<const SampleRow> rows);

 private:
  Rows projected(int layer) const;
  void add_up(const std::optional<Norm>& output_norm);
  void feed_forward(int layer, const Rows& sums, float scale);
  void unembed(const Rows& rows, const Rows& logits);

  Device& device_;
  Group& group_;
  ModelConfig config_;
  const float members_ = static_cast<float>(group_.size());
  Sampler sampler_, scorer_;
  Weight embedding_;
  std::vector<LayerWeights> layers_;
  // The most that any layer needs for a row.
  int64_t projected_size_ = 0, inner_size_ = 0, branch_size_ = 0;
  Norm final_norm_;
  Projection unembedding_;

  DeviceArray<double> frequencies_{device_};
  DeviceArray<float> key_factors_{device_};  // [layer][KV head][head_dim / 2], for int8
  DeviceArray<Token> tokens_{device_};
  DeviceArray<int32_t> positions_{device_};
  DeviceArray<KvMove> sample_moves_{device_};  // to `sampled_rows_`, if those are a copy
  BlockMoves clearing_{device_};               // of `branch_`
  DeviceArray<float> scored_logits_{device_};
  DeviceArray<float> activations_{device_};  // the memory behind the Rows below
  Rows turns_, hidden_, projected_, inner_, logits_;
  Rows branch_;       // zeros, between the outputs that are normalised before they are added
  Rows mlp_weights_;  // see MlpSpec::is_weighed
  Rows own_rows_, sampled_rows_;  // within `hidden_`
  int64_t first_own_row_ = 0;
};

}  // namespace sfi
