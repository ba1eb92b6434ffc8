#include "text/pre_tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <memory>
#include <string>

#include "common/error.h"
#include "common/utf8.h"

namespace sfi {
namespace {

// The pattern that `ByteLevel` stands for, from GPT-2.
constexpr std::string_view kByteLevelPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

template <auto Free>
struct Freer {
  void operator()(auto* pointer) const { Free(pointer); }
};

using Pattern = std::unique_ptr<pcre2_code, Freer<pcre2_code_free>>;

std::string error_text(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

// PCRE2's \s takes U+180E, which Unicode stopped calling a space in 6.3.
std::string with_unicode_spaces(std::string_view pattern) {
  std::string rewritten;
  for (size_t i = 0; i < pattern.size(); ++i) {
    rewritten += pattern[i];
    if (pattern[i] != '\\' || i + 1 == pattern.size()) continue;
    ++i;
    if (pattern[i] == 's' || pattern[i] == 'S') {
      rewritten += pattern[i] == 's' ? "p{White_Space}" : "P{White_Space}";
    } else {
      rewritten += pattern[i];
    }
  }
  return rewritten;
}

Pattern compile(std::string_view pattern, const JsonField& origin, bool literal = false) {
  const std::string text = literal ? std::string(pattern) : with_unicode_spaces(pattern);
  const uint32_t options =
      PCRE2_UTF | (literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C);
  int error = 0;
  PCRE2_SIZE offset = 0;
  Pattern code(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), options,
                             &error, &offset, nullptr));
  if (!code) origin.reject("holds a pattern that does not compile: " + error_text(error));
  pcre2_jit_compile(code.get(), PCRE2_JIT_COMPLETE);  // without JIT, matching is only slower
  return code;
}

}  // namespace

// Each match, and each stretch between matches, goes on to the next stage unless it is dropped.
struct PreTokenizer::Stage {
  Pattern pattern;  // null passes the text on whole
  bool add_prefix_space = false;
  bool drops_matches = false;
  bool drops_rest = false;
};

class PreTokenizer::Run {
 public:
  Run(const std::vector<Stage>& stages, const std::function<bool(std::string_view)>& on_word)
      : stages_(stages), on_word_(on_word) {
    if (!match_ || !context_) throw std::bad_alloc();
    // A run of spaces is backtracked over once, however long it is.
    pcre2_set_match_limit(context_.get(), UINT32_MAX);
  }

  // Recurses once per stage. Returns false once the caller has asked to stop.
  bool split(std::string_view text, size_t stage_index) {
    if (text.empty()) return true;
    if (stage_index == stages_.size()) return on_word_(text);
    const Stage& stage = stages_[stage_index];
    std::string prefixed;
    if (stage.add_prefix_space && text.front() != ' ') {
      prefixed.append(" ").append(text);
      text = prefixed;
    }
    const auto pass_on = [&](std::string_view piece, bool is_dropped) {
      return is_dropped || split(piece, stage_index + 1);
    };
    size_t done = 0;
    for (size_t from = 0; stage.pattern && from < text.size();) {
      const int status =
          pcre2_match(stage.pattern.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                      from, PCRE2_NO_UTF_CHECK, match_.get(), context_.get());
      if (status == PCRE2_ERROR_NOMATCH) break;
      if (status < 0) refuse("the tokenizer cannot split this text: {}", error_text(status));
      const size_t begin = pcre2_get_ovector_pointer(match_.get())[0];
      const size_t end = pcre2_get_ovector_pointer(match_.get())[1];
      if (!pass_on(text.substr(done, begin - done), stage.drops_rest) ||
          !pass_on(text.substr(begin, end - begin), stage.drops_matches)) {
        return false;
      }
      done = from = end;
      if (begin == end && end < text.size()) from += first_char(text.substr(end)).size;
    }
    return pass_on(text.substr(done), stage.drops_rest);
  }

 private:
  const std::vector<Stage>& stages_;
  const std::function<bool(std::string_view)>& on_word_;
  std::unique_ptr<pcre2_match_data, Freer<pcre2_match_data_free>> match_{
      pcre2_match_data_create(1, nullptr)};
  std::unique_ptr<pcre2_match_context, Freer<pcre2_match_context_free>> context_{
      pcre2_match_context_create(nullptr)};
};

PreTokenizer::PreTokenizer(const JsonField& settings) {
  add_stages(settings);
  if (!byte_level_) settings.reject("has no ByteLevel step: only byte-level BPE is supported");
}

PreTokenizer::PreTokenizer(PreTokenizer&&) noexcept = default;

PreTokenizer::~PreTokenizer() = default;

void PreTokenizer::add_stages(const JsonField& settings) {
  constexpr size_t kMaxStages = 64;
  const std::string& type = settings.at("type").string();
  if (byte_level_) settings.reject("follows the ByteLevel step, which is not supported");
  if (stages_.size() == kMaxStages) settings.reject("is past the limit of 64 steps");
  if (type == "Sequence") {
    for (const JsonField& step : settings.at("pretokenizers").elements()) add_stages(step);
  } else if (type == "ByteLevel") {
    byte_level_ = true;
    stages_.push_back(
        {settings.boolean_or("use_regex", true) ? compile(kByteLevelPattern, settings) : nullptr,
         settings.boolean_or("add_prefix_space", true)});
  } else if (type == "Digits") {
    const bool singly = settings.boolean_or("individual_digits", false);
    stages_.push_back({compile(singly ? R"(\p{N})" : R"(\p{N}+)", settings)});
  } else if (type == "Split") {
    const JsonField behavior = settings.at("behavior");
    const bool removes = behavior.string() == "Removed";
    if (!removes && behavior.string() != "Isolated")
      behavior.reject_as_not("a supported behaviour (Isolated or Removed)");
    const bool inverts = settings.boolean_or("invert", false);
    const JsonField pattern = settings.at("pattern");
    const bool literal = pattern.find("String").has_value();
    stages_.push_back(
        {.pattern = compile(pattern.at(literal ? "String" : "Regex").string(), pattern, literal),
         .drops_matches = removes && !inverts,
         .drops_rest = removes && inverts});
  } else {
    settings.at("type").reject_as_not("a supported step (Sequence, ByteLevel, Digits or Split)");
  }
}

bool PreTokenizer::adds_prefix_space() const { return stages_.back().add_prefix_space; }

void PreTokenizer::split(std::string_view text,
                         const std::function<bool(std::string_view)>& on_word) const {
  Run(stages_, on_word).split(text, 0);
}

}  // namespace sfi
