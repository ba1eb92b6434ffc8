#include "cli/question.h"

#include <unistd.h>

#include <cstdio>
#include <nlohmann/json.hpp>

#include "common/files.h"
#include "common/log.h"

namespace sfi {

Json Question::body(bool is_chat, const std::string& message) const {
  constexpr int64_t kChatTokens = 4096;  // room to reason
  constexpr int64_t kRawTokens = 256;    // a plain continuation may never end
  if (message.empty()) refuse("the prompt is empty: give some text");
  Json body = numbers;
  body["max_tokens"] = max_tokens.value_or(is_chat ? kChatTokens : kRawTokens);
  if (!stops.empty()) body["stop"] = stops;
  body["ignore_eos"] = ignore_eos;
  if (cache_salt) body["cache_salt"] = *cache_salt;
  if (seed) body["seed"] = *seed;
  if (sfi_options) body["sfi"] = parse_json(*sfi_options, "--selector");
  if (!is_chat) {
    if (system || template_variables)
      refuse("--system and --chat-template-kwargs need a chat template");
    body["prompt"] = message;
    body["split_special_tokens"] = true;
    return body;
  }
  if (system) body["messages"].push_back({{"role", "system"}, {"content", *system}});
  body["messages"].push_back({{"role", "user"}, {"content", message}});
  if (template_variables)
    body["chat_template_kwargs"] = parse_json(*template_variables, "--chat-template-kwargs");
  return body;
}

void AnswerPrinter::print(std::string_view text, std::string_view reasoning) {
  if (!reasoning.empty() && ::isatty(STDERR_FILENO) != 0) {
    std::fputs(fmt::format("\x1b[2m{}\x1b[0m", reasoning).c_str(), stderr);
    is_reasoning_ = true;
  }
  if (text.empty()) return;
  if (std::exchange(is_reasoning_, false)) std::fputs("\n\n", stderr);
  if (std::fwrite(&text.front(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0)
    write_error_ = system_reason();
}

void AnswerPrinter::finish() {
  print("\n");
  if (write_error_) refuse("cannot write the answer: {}", *write_error_);
}

void log_summary(const JsonField& reply) {
  const auto count = [&](const char* part, const char* key) {
    return reply.at(part).at(key).integer(0, INT64_MAX);
  };
  const auto seconds = [&](const char* key) { return reply.at("sfi").at(key).number(0, 1e18); };
  const auto rate = [](int64_t tokens, double time) {
    return time > 0 ? static_cast<double>(tokens) / time : 0;
  };
  const int64_t cached =
      reply.at("usage").at("prompt_tokens_details").at("cached_tokens").integer(0, INT64_MAX);
  const int64_t prompt_tokens = count("usage", "prompt_tokens") - cached;
  const int64_t generated = count("usage", "completion_tokens");
  const bool is_cut = reply.at("choices").elements().at(0).at("finish_reason").string() == "length";
  log_info("prefill: {} tokens in {:.2f} s ({:.1f} a second){}", prompt_tokens,
           seconds("prefill_seconds"), rate(prompt_tokens, seconds("prefill_seconds")),
           cached > 0 ? fmt::format(", after {} that were cached", cached) : "");
  log_info("answer: {} tokens ({:.1f} a second) from {} slow and {} fast steps, {} approximated{}",
           generated, rate(generated - 1, seconds("decode_seconds")), count("sfi", "slow_steps"),
           count("sfi", "fast_steps"), count("sfi", "approximated_tokens"),
           is_cut ? "; cut short by --max-tokens or the context" : "");
  if (reply.at("sfi").find("drafted"))
    log_info("drafts: {} of {} accepted", count("sfi", "accepted"), count("sfi", "drafted"));
}

}  // namespace sfi
