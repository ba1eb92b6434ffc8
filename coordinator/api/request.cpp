#include "coordinator/api/request.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>

#include "common/utf8.h"
#include "coordinator/api/content_rule.h"
#include "coordinator/api/dialects/dialect.h"

namespace sfi {
namespace {

constexpr size_t kMaxStopBytes = 1024;

void read_sampling(const JsonField& body, SequenceSettings& settings) {
  const auto read = [&](const char* key, float& value, double min, double max) {
    value = static_cast<float>(body.number_or(key, value, min, max));
  };
  Sampling& sampling = settings.sampling;
  read("temperature", sampling.temperature, 0, kMaxTemperature);
  read("top_p", sampling.top_p, 0, 1);
  read("min_p", sampling.min_p, 0, 1);
  read("presence_penalty", settings.penalties.presence, -2, 2);
  read("frequency_penalty", settings.penalties.frequency, -2, 2);
  read("repetition_penalty", settings.penalties.repetition, 0.01, 100);
  sampling.top_k = static_cast<int32_t>(
      std::clamp<int64_t>(body.integer_or("top_k", sampling.top_k, -1, INT64_MAX), 0, INT32_MAX));
  if (const auto seed = body.find("seed")) {
    sampling.seed = seed->raw().is_number_unsigned() ? seed->raw().get<uint64_t>()
                                                     : seed->integer(INT64_MIN, INT64_MAX);
  }
}

std::map<Token, float> read_biases(const JsonField& field, Token num_tokens) {
  std::map<Token, float> biases;
  for (const std::string& key : field.keys()) {
    Token token = -1;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    if (end != key.data() + key.size() || token < 0 || token >= num_tokens) {
      field.at(key).reject(fmt::format("must be named by a token id from 0 to {}", num_tokens - 1));
    }
    biases[token] = static_cast<float>(field.at(key).number(-100, 100));
  }
  return biases;
}

// OpenAI's client has used both "in_memory" and "in-memory".
CacheRetention read_retention(const JsonField& field) {
  if (field.string() == "in_memory" || field.string() == "in-memory")
    return CacheRetention::in_memory;
  if (field.string() != "24h") field.reject_as_not("in_memory or 24h");
  return CacheRetention::one_day;
}

// A reply that is not streamed is held in memory, so `max_tokens` is lowered to fit the size limit.
// Log-probabilities reach that limit so soon that an explicit `max_tokens` is refused instead.
void fit_reply(const JsonField& body, const ServedModel& model, Request& request) {
  if (request.reply.stream) return;
  const Sampling& sampling = request.settings.sampling;
  const int64_t entry_bytes = request.reply.dialect->facts.logprob_bytes;
  const int64_t token_bytes =
      16 + (sampling.logprobs ? (2 + sampling.num_top_logprobs) * entry_bytes : 0);
  const int64_t most = model.limits.max_reply_bytes / token_bytes / request.num_choices();
  int32_t& max_tokens = request.settings.max_tokens;
  if (std::min<int64_t>(max_tokens, model.max_context) <= most) return;
  for (const char* key : {"max_completion_tokens", "max_tokens"}) {
    if (const auto field = body.find(key); field && sampling.logprobs) {
      field->reject(
          fmt::format("could make a reply past the limit of {} (--max-reply-size): ask for at most "
                      "{} tokens, for fewer choices or log-probabilities, or for a stream",
                      format_bytes(model.limits.max_reply_bytes), most));
    }
  }
  max_tokens = static_cast<int32_t>(std::max<int64_t>(most, 1));
}

// Applies the checkpoint's `max_length`, which counts prompt and answer, unless the request has a
// limit of its own. A prompt that already reaches it is exempt, since it would get no answer.
void obey_max_length(const JsonField& body, const GenerationConfig& suggested, Request& request) {
  if (!suggested.max_length) return;
  for (const char* key : {"max_tokens", "max_completion_tokens", "max_output_tokens"}) {
    if (body.find(key)) return;
  }
  const int64_t room = *suggested.max_length - request.longest_prompt();
  int32_t& max_tokens = request.settings.max_tokens;
  if (room > 0) max_tokens = static_cast<int32_t>(std::min<int64_t>(max_tokens, room));
}

// Some models have the tokens for reasoning, but were never taught to use them. With its usual
// opening barred by a grammar, such a model would start to think and never stop.
void forbid_unasked_thought(const ServedModel& model, OutputFormat& output) {
  if ((output.content || output.must_call) && output.reasoning == Reasoning::may_open &&
      !model.chat_template->mentions(kThinkClosing))
    output.reasoning = Reasoning::none;
}

}  // namespace

int64_t Request::prompt_tokens() const {
  int64_t total = 0;
  for (const std::vector<Token>& prompt : prompts) total += std::ssize(prompt);
  return total;
}

int64_t Request::longest_prompt() const {
  int64_t longest = 0;
  for (const std::vector<Token>& prompt : prompts) longest = std::max(longest, std::ssize(prompt));
  return longest;
}

const Dialect& read_dialect(const JsonField& url) {
  std::vector<std::string_view> paths;
  for (const Dialect* dialect : all_dialects()) {
    if (url.string() == paths.emplace_back(dialect->facts.path)) return *dialect;
  }
  url.reject_as_not(fmt::format("{}", fmt::join(paths, " or ")));
}

// The shared list has fields of OpenAI's, vLLM's and other servers' APIs.
void refuse_unsupported(const JsonField& body, const Json& own) {
  static const Json shared = Json::parse(R"({
      "repeat_penalty": 1, "length_penalty": 1, "typical_p": 1, "top_a": 0, "mirostat": 0,
      "use_beam_search": false, "min_tokens": 0, "bad_words": [],
      "include_stop_str_in_output": false, "skip_special_tokens": true,
      "allowed_token_ids": null, "truncate_prompt_tokens": null, "prompt_logprobs": null,
      "prompt_embeds": null, "logits_processors": null, "guided_whitespace_pattern": null,
      "grammar": null, "json_schema": null, "regex": null, "ebnf": null, "structural_tag": null,
      "suffix": ""})");
  for (const Json* fields : {&shared, &own}) {
    for (const auto& [key, neutral] : fields->items()) {
      const std::optional<JsonField> field = body.find(key);
      if (!field || field->raw() == neutral) continue;
      field->reject(neutral.is_null()
                        ? "is not supported on this route: leave it out"
                        : "is not supported: leave it out or set it to " + neutral.dump());
    }
  }
}

void read_logprobs(const JsonField& body, Sampling& sampling) {
  sampling.logprobs = body.boolean_or("logprobs", false);
  sampling.num_top_logprobs =
      static_cast<int32_t>(body.integer_or("top_logprobs", 0, 0, kMaxTopLogprobs));
  if (sampling.num_top_logprobs > 0 && !sampling.logprobs)
    body.at("top_logprobs").reject("needs 'logprobs' to be true");
}

std::optional<Mode> read_model_field(const JsonField& body, const ServedModel& model) {
  const std::string name = body.string_or("model", model.name);
  if (name == model.name) return std::nullopt;
  if (name.starts_with(model.name + ":"))
    return parse_mode(name.substr(model.name.size() + 1), "model");
  throw InputError(fmt::format("this server has no model '{}': ask for '{}', or leave 'model' out",
                               excerpt(name), model.name),
                   "model", "model_not_found");
}

std::vector<std::string> read_stops(const JsonField& field, const ServedModel& model) {
  // A stored job lists the checkpoint's stop strings in `stop`, so the limit must admit them all.
  const int64_t max_stops =
      std::max(model.limits.max_stops, std::ssize(model.checkpoint.generation().stops));
  if (field.is_array() && std::ssize(field.raw()) > max_stops) {
    field.reject(fmt::format("holds more than the limit of {} strings (--max-stops)", max_stops));
  }
  std::vector<std::string> stops;
  for (const JsonField& stop : field.is_array() ? field.elements() : std::vector{field}) {
    if (stop.string().size() > kMaxStopBytes) {
      stop.reject(fmt::format("is longer than the limit of {} bytes", kMaxStopBytes));
    }
    if (!stop.string().empty()) stops.push_back(stop.string());
  }
  return stops;
}

EncodeOptions read_encoding(const JsonField& body) {
  return {.add_special_tokens = body.boolean_or("add_special_tokens", true),
          .match_special = !body.boolean_or("split_special_tokens", false)};
}

Request read_settings(const JsonField& body, const ServedModel& model, int64_t default_max_tokens) {
  Request request{.settings = model.default_settings()};
  ReplyOptions& reply = request.reply;
  SequenceSettings& settings = request.settings;

  const std::optional<Mode> named_mode = read_model_field(body, model);
  reply.model = body.string_or("model", model.name);
  settings.options.mode = named_mode.value_or(model.options.mode);
  if (const auto options = body.find("sfi")) {
    read_options(*options, settings.options,
                 std::array<std::string_view, 2>{"trace", "support_bins"});
    fit_prompt_rows(settings.options, model.checkpoint.config());
    reply.trace = options->boolean_or("trace", false);
    reply.support_bins =
        static_cast<int32_t>(options->integer_or("support_bins", 0, 0, kMaxSupportBins));
    if (named_mode && *named_mode != settings.options.mode) {
      options->at("mode").reject("differs from the mode in 'model': give only one");
    }
  }

  read_sampling(body, settings);
  if (const auto biases = body.find("logit_bias"))
    request.biases = read_biases(*biases, model.tokenizer().size());
  const GenerationConfig& suggested = model.checkpoint.generation();
  const int64_t max_tokens = body.integer_or(
      "max_tokens", suggested.max_new_tokens.value_or(default_max_tokens), 0, INT64_MAX);
  settings.max_tokens = static_cast<int32_t>(std::min<int64_t>(
      body.integer_or("max_completion_tokens", max_tokens, 0, INT64_MAX), INT32_MAX));
  settings.ignore_eos = body.boolean_or("ignore_eos", false);
  request.n = body.integer_or("n", 1, 1, INT64_MAX);
  if (request.n > model.limits.max_choices) {
    body.at("n").reject(
        fmt::format("is over the limit of {} choices (--max-choices)", model.limits.max_choices));
  }
  if (body.integer_or("best_of", request.n, 1, INT64_MAX) != request.n)
    body.at("best_of").reject("is not supported: leave it out or set it to 'n'");
  const std::optional<JsonField> stops = body.find("stop");
  reply.stops = stops ? read_stops(*stops, model) : suggested.stops;
  request.cache_salt = body.string_or("cache_salt", "");
  if (const auto tokens = body.find("stop_token_ids")) {
    if (tokens->is_array() && std::ssize(tokens->raw()) > model.limits.max_stops) {
      tokens->reject(
          fmt::format("holds more than the limit of {} ids (--max-stops)", model.limits.max_stops));
    }
    reply.stop_tokens = tokens->integers(0, model.tokenizer().size() - 1);
  }
  if (const auto retention = body.find("prompt_cache_retention"))
    request.retention = read_retention(*retention);
  reply.echo = body.boolean_or("echo", false);
  reply.stream = body.boolean_or("stream", false);
  if (const auto options = body.find("stream_options")) {
    reply.include_usage = options->boolean_or("include_usage", false);
  }
  return request;
}

Request read_request(const Dialect& dialect, const RequestBody& body, const ServedModel& model) {
  Request request = dialect.read(body, model);
  request.reply.dialect = &dialect;
  read_content_rule(body, request.reply.output);
  forbid_unasked_thought(model, request.reply.output);
  fit_recall(request.settings.options, request.longest_prompt());
  obey_max_length(body.fields, model.checkpoint.generation(), request);
  fit_reply(body.fields, model, request);
  return request;
}

OrderedBody body_of_line(std::string_view text) {
  return [text] { return jinja::Value::from_json(text).member("body"); };
}

Request read_batch_line(const JsonField& line, std::string_view text, const ServedModel& model) {
  if (line.string_or("method", "POST") != "POST") line.at("method").reject_as_not("POST");
  Request request =
      read_request(read_dialect(line.at("url")), {line.at("body"), body_of_line(text)}, model);
  if (std::exchange(request.reply.stream, false)) fit_reply(line.at("body"), model, request);
  return request;
}

}  // namespace sfi
