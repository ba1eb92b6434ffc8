#include "coordinator/jobs/stored_request.h"

#include <xxhash.h>

#include <nlohmann/json.hpp>

#include "common/sha256.h"
#include "coordinator/api/dialects/dialect.h"

namespace sfi {
namespace {

// It reads a piece at a time, since a rank of a group has no room for the whole model.
XXH128_hash_t hash_stored(const Checkpoint& checkpoint, std::span<const std::byte> bytes) {
  constexpr size_t kPieceBytes = 32 * kMiB;
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state(XXH3_createState(),
                                                                       XXH3_freeState);
  XXH3_128bits_reset(state.get());
  for (size_t first = 0; first < bytes.size(); first += kPieceBytes) {
    XXH3_128bits_update(state.get(), &bytes[first], std::min(kPieceBytes, bytes.size() - first));
    checkpoint.let_go();
  }
  return XXH3_128bits_digest(state.get());
}

// Widening would move 0.01F just outside a range that starts at 0.01.
Json number(float value) { return Json::parse(fmt::format("{}", value)); }
Json number(int32_t value) { return value; }

// What read_settings and read_logprobs read back, whatever the request's dialect.
Json body_of(const Request& request) {
  const auto& [options, sampling, max_tokens, ignore_eos, penalties, bins] = request.settings;
  const ReplyOptions& reply = request.reply;
  Json body = {{"temperature", number(sampling.temperature)},
               {"top_p", number(sampling.top_p)},
               {"min_p", number(sampling.min_p)},
               {"top_k", sampling.top_k},
               {"seed", sampling.seed},
               {"presence_penalty", number(penalties.presence)},
               {"frequency_penalty", number(penalties.frequency)},
               {"repetition_penalty", number(penalties.repetition)},
               {"max_tokens", max_tokens},
               {"ignore_eos", ignore_eos},
               {"n", request.n},
               {"cache_salt", request.cache_salt},
               {"stop", reply.stops},
               {"echo", reply.echo},
               {"sfi", {{"mode", mode_name(options.mode)}, {"trace", reply.trace}}}};
  if (options.sparse_prefill) body["sfi"]["sparse_prefill"] = true;
  if (reply.support_bins > 0) body["sfi"]["support_bins"] = reply.support_bins;
  if (!reply.stop_tokens.empty()) body["stop_token_ids"] = reply.stop_tokens;
  if (request.retention == CacheRetention::one_day) body["prompt_cache_retention"] = "24h";
  if (sampling.logprobs) {
    body["logprobs"] = true;
    body["top_logprobs"] = sampling.num_top_logprobs;
  }
  for (const auto& [token, bias] : request.biases)
    body["logit_bias"][std::to_string(token)] = number(bias);
  SfiOptions copy = options;
  for (const OptionSpec& spec : option_specs(copy)) {
    body["sfi"][spec.name] =
        std::visit([](const auto* value) { return number(*value); }, spec.value);
  }
  if (options.mode == Mode::exact && !options.has_own_budget) body["sfi"].erase("budget");
  return body;
}

}  // namespace

StoredRequest StoredRequest::of(const Request& request) {
  const ReplyOptions& reply = request.reply;
  Json settings = {{"url", reply.dialect->facts.path},
                   {"body", body_of(request)},
                   {"model", reply.model},
                   {"unechoed_tokens", reply.num_unechoed}};
  settings.update(reply.output.to_json());
  if (!reply.repeated.empty()) settings["repeated"] = reply.repeated;
  if (!reply.id.empty()) settings.update({{"id", reply.id}, {"created_at", reply.created_at}});
  StoredRequest stored;
  for (const std::vector<Token>& prompt : request.prompts) {
    settings["prompt_lengths"].push_back(prompt.size());
    stored.tokens.insert(stored.tokens.end(), prompt.begin(), prompt.end());
  }
  stored.settings = dump_json(settings);
  return stored;
}

Request StoredRequest::restore(const ServedModel& model) const {
  const Json parsed = parse_json(settings, "the stored job");
  const JsonField fields(parsed, "the stored job");
  Request request = read_settings(fields.at("body"), model);
  read_logprobs(fields.at("body"), request.settings.sampling);
  if (!fields.at("body").at("sfi").find("recall")) request.settings.options.recall = 0;
  if (!fields.at("body").at("sfi").find("sparse_prefill"))
    request.settings.options.sparse_prefill = false;
  request.reply.dialect = &read_dialect(fields.at("url"));
  request.reply.model = fields.at("model").string();
  request.reply.num_unechoed = fields.at("unechoed_tokens").integer(0, INT64_MAX);
  request.reply.output = OutputFormat::from_json(fields);
  request.reply.repeated = fields.string_or("repeated", "");
  request.reply.id = fields.string_or("id", "");
  request.reply.created_at = fields.integer_or("created_at", 0, 0, INT64_MAX);
  if (!std::ranges::all_of(
          tokens, [&](Token token) { return token >= 0 && token < model.tokenizer().size(); })) {
    refuse("the stored job's tokens are damaged: submit it again");
  }
  auto next = tokens.begin();
  for (const JsonField& length : fields.at("prompt_lengths").elements()) {
    const auto first = std::exchange(next, next + length.integer(0, tokens.end() - next));
    request.prompts.emplace_back(first, next);
  }
  return request;
}

std::vector<Digest> StoredRequest::page_names(const Tenant& tenant) const {
  const Json parsed = parse_json(settings, "the stored job");
  const JsonField fields(parsed, "the stored job");
  const std::string salt = fields.at("body").string_or("cache_salt", "");
  std::vector<Digest> names;
  std::span<const Token> rest = tokens;
  for (const JsonField& length : fields.at("prompt_lengths").elements()) {
    const std::span<const Token> prompt = rest.first(length.integer(0, std::ssize(rest)));
    rest = rest.subspan(prompt.size());
    std::ranges::copy(PageNames::of(prompt, salt, tenant).pages, std::back_inserter(names));
  }
  return names;
}

ModelFingerprint model_fingerprint(const Checkpoint& checkpoint) {
  const ModelConfig& config = checkpoint.config();
  std::string text =
      fmt::format("{} {} {}", config.model_type, config.num_layers(), config.hidden_size);
  for (Token token = 0; token < checkpoint.tokenizer().size_in_file(); ++token) {
    const std::string_view bytes = checkpoint.tokenizer().bytes(token);
    text.append(fmt::format(" {}:", bytes.size())).append(bytes);
  }
  constexpr size_t kNumSamples = 16, kSampleBytes = 1024;
  const HostWeights& weights = checkpoint.weights();
  for (int layer = 0; layer < config.num_layers(); ++layer) {
    for (const Role role :
         {Role::query, config.layers[layer].experts ? Role::expert_down : Role::down}) {
      const std::string_view all = as_text(weights.at(role, layer).values.bytes);
      for (size_t i = 0; i < kNumSamples; ++i)
        text += all.substr(all.size() / kNumSamples * i, kSampleBytes);
    }
    checkpoint.let_go();
  }
  const std::string sampled = sha256_hex(text);
  text = sampled;
  const auto add = [&](const HostTensor& tensor) {
    const XXH128_hash_t hash = hash_stored(checkpoint, tensor.bytes);
    text += fmt::format(" {} {:x} {:x}", static_cast<int>(tensor.type), hash.high64, hash.low64);
  };
  for (const HostWeight& weight : weights.tensors) {
    add(weight.values);
    if (weight.bias) add(*weight.bias);
    if (weight.scales) add(weight.scales->grid);
  }
  return {sha256_hex(text), sampled};
}

}  // namespace sfi
