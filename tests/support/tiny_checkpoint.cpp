#include "tests/support/tiny_checkpoint.h"

#include <cmath>

#include "common/utf8.h"
#include "model/families/families.h"
#include "tests/support/random_values.h"

namespace sfi::test {

Json byte_tokenizer() {
  Json vocabulary;
  char32_t next_stand_in = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    std::string spelling;
    append_char(spelling, visible ? byte : next_stand_in++);
    vocabulary[spelling] = static_cast<int>(byte);
  }
  return {{"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", Json::array()}}},
          {"pre_tokenizer", {{"type", "ByteLevel"}, {"add_prefix_space", false}}},
          {"added_tokens", {{{"id", kTinyEndToken}, {"content", "<|end|>"}, {"special", true}}}}};
}

std::string safetensors_bytes(const Json& header, const std::string& data, size_t header_size) {
  std::string text = header.dump();
  text.resize(std::max<size_t>(round_up(std::ssize(text), 8), header_size), ' ');
  const uint64_t size = text.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + text + data;
}

TinyCheckpoint::TinyCheckpoint(const Json& changes)
    : config{{"model_type", "llama"},    {"hidden_size", 64},
             {"intermediate_size", 96},  {"num_hidden_layers", 2},
             {"num_attention_heads", 6}, {"num_key_value_heads", 3},
             {"head_dim", 32},           {"vocab_size", 257},
             {"eos_token_id", 256},      {"max_position_embeddings", 1 << 20}} {
  config.update(changes);
  const ModelConfig shape = read_model_config({config, "config.json"});
  Random random(1);
  const auto add = [&](const std::string& name, const std::vector<int64_t>& sizes,
                       double gain = 1) {
    const bool is_norm = sizes.size() == 1;
    const std::vector<Bf16> values =
        is_norm
            ? std::vector<Bf16>(sizes[0], to_bf16(1))
            : random.bf16s(sizes[0] * sizes[1], gain / std::sqrt(static_cast<double>(sizes[1])));
    const size_t begin = data.size();
    data.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Bf16));
    header[name + ".weight"] = {
        {"dtype", "BF16"}, {"shape", sizes}, {"data_offsets", {begin, data.size()}}};
  };
  const int64_t hidden = shape.hidden_size;
  const auto add_mlp = [&](const std::string& prefix, int64_t inner) {
    add(prefix + "gate_proj", {inner, hidden});
    add(prefix + "up_proj", {inner, hidden});
    add(prefix + "down_proj", {hidden, inner});
  };
  add("model.embed_tokens", {shape.vocab_size, hidden});
  add("lm_head", {shape.vocab_size, hidden}, 3);
  add("model.norm", {hidden});
  for (int layer = 0; layer < shape.num_layers(); ++layer) {
    const std::string prefix = fmt::format("model.layers.{}.", layer);
    const LayerSpec& spec = shape.layers[layer];
    add(prefix + "input_layernorm", {hidden});
    add(prefix + "post_attention_layernorm", {hidden});
    add(prefix + "self_attn.q_proj", {shape.heads.query_size(), hidden}, 3);  // sharp attention
    add(prefix + "self_attn.k_proj", {shape.heads.key_size(), hidden});
    add(prefix + "self_attn.v_proj", {shape.heads.key_size(), hidden});
    add(prefix + "self_attn.o_proj", {hidden, shape.heads.query_size()});
    if (spec.attention.qk_norm) {
      add(prefix + "self_attn.q_norm", {shape.heads.head_dim});
      add(prefix + "self_attn.k_norm", {shape.heads.head_dim});
    }
    if (spec.mlp) {
      add_mlp(prefix + "mlp.", spec.mlp->inner_size);
      continue;
    }
    add(prefix + "mlp.gate", {spec.experts->num_experts, hidden});
    for (int i = 0; i < spec.experts->num_experts; ++i) {
      add_mlp(fmt::format("{}mlp.experts.{}.", prefix, i), spec.experts->inner_size);
    }
  }
  folder.write("tokenizer.json", byte_tokenizer().dump());
  save();
}

void TinyCheckpoint::save() const {
  folder.write("config.json", config.dump());
  folder.write(kWeightsFile, safetensors_bytes(header, data));
}

Json tiny_experts(const Json& changes) {
  Json config{{"model_type", "qwen3_moe"},
              {"head_dim", 64},
              {"num_experts", 5},
              {"num_experts_per_tok", 2},
              {"moe_intermediate_size", 32}};
  config.update(changes);
  return config;
}

const Checkpoint& tiny_model() {
  static const Checkpoint checkpoint = TinyCheckpoint().load();  // its mapping outlives the files
  return checkpoint;
}

SequenceRequest tiny_request(Mode mode, int64_t prompt_tokens, int32_t max_tokens, uint64_t seed) {
  return {
      .prompt = Random(seed).integers(prompt_tokens, 0, 255),
      .settings = {.options = {.mode = mode,
                               .recent = 16,
                               .budget = 48,
                               .recall = 0,
                               .min_gap = 3,
                               .max_gap = 7,
                               // With more, random weights would select only the nearest tokens.
                               .recency = 0.05F},
                   .sampling = {.logprobs = true},
                   .max_tokens = max_tokens,
                   .ignore_eos = true}};
}

}  // namespace sfi::test
