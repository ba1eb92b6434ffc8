#include "text/tokenizer.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/sizes.h"
#include "common/utf8.h"
#include "text/added_tokens.h"
#include "text/bpe.h"
#include "text/nfc.h"
#include "text/pre_tokenizer.h"
#include "text/space_marks.h"

namespace sfi {
namespace {

// BPE takes some twenty bytes of memory for each byte of a word.
constexpr int64_t kMaxWordBytes = 8 * kMiB;

bool wants_nfc(const JsonField& normalizer) {
  const std::string& type = normalizer.at("type").string();
  if (type == "NFC") return true;
  if (type != "Sequence") normalizer.at("type").reject_as_not("NFC, the only supported normalizer");
  return std::ranges::count_if(normalizer.at("normalizers").elements(), wants_nfc) > 0;
}

// DeepSeek does not mark the tokens of its roles as special.
bool is_spelled_as_control(std::string_view content) {
  return (content.starts_with("<|") && content.ends_with("|>")) ||
         (content.starts_with("<｜") && content.ends_with("｜>"));
}

// Calls `on_text` for the stretches between added tokens, and appends the tokens themselves.
template <typename OnText>
void split_on(const AddedTokens& added, std::string_view text, std::span<const ByteRange> quoted,
              int64_t stop_after, std::vector<Token>& tokens, OnText on_text) {
  for (size_t at = 0; at < text.size() && std::ssize(tokens) <= stop_after;) {
    const std::optional<AddedTokens::Match> match = added.find(text, at, quoted);
    on_text(ByteRange{at, match ? match->begin : text.size()});
    if (!match) return;
    tokens.push_back(match->id);
    at = match->end;
  }
}

// The parts of `ranges` within `window`, counted from its start.
std::vector<ByteRange> ranges_within(std::span<const ByteRange> ranges, ByteRange window) {
  std::vector<ByteRange> within;
  for (const ByteRange& range : overlapping(ranges, window)) {
    within.push_back({std::max(range.begin, window.begin) - window.begin,
                      std::min(range.end, window.end) - window.begin});
  }
  return within;
}

}  // namespace

struct Tokenizer::Parts {
  using AddedById = std::map<Token, TokenSettings>;

  Parts(const JsonField& settings, const TokenizerConfig& config, int64_t max_size)
      : bpe(settings.at("model")) {
    if (bpe.has_fallback()) {
      space_prefix = read_space_marks(settings);
    } else {
      read_byte_level(settings, config);
    }
    AddedById added;
    size = static_cast<Token>(bpe.token_bytes().size());
    if (const auto tokens = settings.find("added_tokens")) {
      for (const JsonField& token : tokens->elements()) {
        // Gemma's text models have no row for the token of an image.
        const auto id = static_cast<Token>(token.at("id").integer(0, kMaxVocabularySize - 1));
        if (id < max_size || !bpe.has_fallback()) note_token(id, TokenSettings::read(token), added);
      }
    }
    size_in_file = size;
    if (size == 0) settings.reject("holds no tokens");
    note_config_tokens(config, max_size, added);
    for (const auto& [id, token] : added) add_token(id, token);
    if (const auto processor = settings.find("post_processor")) read_post_processor(*processor);
  }

  void read_byte_level(const JsonField& settings, const TokenizerConfig& config) {
    const bool adds_space = pre_tokenizer.emplace(settings.at("pre_tokenizer")).adds_prefix_space();
    if (const auto normalizer = settings.find("normalizer")) nfc = wants_nfc(*normalizer);
    if (config.add_prefix_space.value_or(adds_space) == adds_space) return;
    settings.at("pre_tokenizer")
        .reject(
            "and tokenizer_config.json differ in 'add_prefix_space': give it one value in both "
            "files");
  }

  // What the normalizer makes of a stretch, but for marking its spaces. Empty if it is the same.
  std::optional<QuotedText> normalise(std::string_view text, std::vector<ByteRange> quoted) const {
    if (nfc) return to_nfc(text, quoted);
    if (space_prefix != SpacePrefix::each_stretch || text.empty()) return std::nullopt;
    for (ByteRange& range : quoted) range = {range.begin + 1, range.end + 1};
    return QuotedText{" " + std::string(text), std::move(quoted)};
  }

  // Calls `on_word` for each word of a piece between added tokens, until it returns false.
  void split(std::string_view piece, bool starts_text,
             const std::function<bool(std::string_view)>& on_word) const {
    if (pre_tokenizer) {
      pre_tokenizer->split(piece, on_word);
      return;
    }
    std::string prefixed;
    if ((space_prefix == SpacePrefix::each_piece ||
         (space_prefix == SpacePrefix::first_piece && starts_text)) &&
        !piece.empty() && !piece.starts_with(' ') && !piece.starts_with(kSpaceMark)) {
      prefixed.append(" ").append(piece);
      piece = prefixed;
    }
    while (!piece.empty()) {
      const std::string_view word = piece.substr(0, bpe.word_size(piece));
      if (!on_word(word)) return;
      piece.remove_prefix(word.size());
    }
  }

  void note_token(Token id, const TokenSettings& token, AddedById& added) {
    added[id] = token;
    added_ids[token.content] = id;
    size = std::max(size, id + 1);
  }

  // As in transformers, a token keeps the id that its spelling has, and else takes the next one.
  void note_config_tokens(const TokenizerConfig& config, int64_t max_size, AddedById& added) {
    boost::unordered_flat_map<std::string_view, Token> plain_ids;
    for (Token id = 0; id < std::ssize(bpe.token_bytes()); ++id)
      plain_ids.emplace(bpe.token_bytes()[id], id);
    const auto note = [&](const TokenSettings& token) {
      if (token.content.empty()) return;
      if (const auto known = added_ids.find(token.content); known != added_ids.end()) {
        added[known->second] = token;
        return;
      }
      const std::optional<std::string> bytes = bpe.bytes_of(token.content);
      const auto plain = bytes ? plain_ids.find(*bytes) : plain_ids.end();
      const bool is_plain = plain != plain_ids.end();
      if (is_plain || size < max_size) note_token(is_plain ? plain->second : size, token, added);
    };
    std::ranges::for_each(config.listed, note);
    for (const TokenSettings& token : config.named) {
      if (!added_ids.contains(token.content)) note(token);
    }
  }

  // In order of id.
  void add_token(Token id, const TokenSettings& settings) {
    added_bytes.resize(id + 1);
    special.resize(id + 1);
    added_bytes[id] = bpe.bytes_of(settings.content).value_or(settings.content);
    special[id] = settings.special;
    const auto normal = settings.normalized ? normalise(settings.content, {}) : std::nullopt;
    (settings.normalized ? added_after_nfc : added_before_nfc)
        .add({.id = id,
              .content = normal ? normal->text : settings.content,
              .control = settings.special || is_spelled_as_control(settings.content),
              .strips_left = settings.strips_left,
              .strips_right = settings.strips_right});
  }

  void read_post_processor(const JsonField& processor) {
    const std::string& type = processor.at("type").string();
    if (type == "Sequence") {
      for (const JsonField& step : processor.at("processors").elements()) read_post_processor(step);
    } else if (type == "TemplateProcessing") {
      read_template(processor);
    } else if (type != "ByteLevel") {
      processor.at("type").reject_as_not("ByteLevel, TemplateProcessing or Sequence");
    }
  }

  void read_template(const JsonField& processor) {
    std::vector<Token> before;
    std::vector<Token>* side = &before;
    for (const JsonField& piece : processor.at("single").elements()) {
      if (const auto name = piece.find("SpecialToken")) {
        const JsonField entry = processor.at("special_tokens").at(name->at("id").string());
        for (const Token id : entry.at("ids").integers(0, size - 1)) side->push_back(id);
      } else {
        side = &suffix;
      }
    }
    prefix.insert(prefix.begin(), before.begin(), before.end());
  }

  Bpe bpe;
  std::optional<PreTokenizer> pre_tokenizer;  // unless it has byte fallback
  SpacePrefix space_prefix = SpacePrefix::none;
  bool nfc = false;
  AddedTokens added_before_nfc, added_after_nfc;
  std::map<std::string, Token, std::less<>> added_ids;
  std::vector<std::string> added_bytes;  // by id
  std::vector<bool> special;             // by id
  std::vector<Token> prefix, suffix;
  Token size = 0;
  Token size_in_file = 0;
};

Tokenizer::Tokenizer(const JsonField& settings, const TokenizerConfig& config, int64_t max_size)
    : parts_(std::make_unique<Parts>(settings, config, max_size)) {}

Tokenizer Tokenizer::from_file(const std::filesystem::path& path, const TokenizerConfig& config,
                               int64_t max_size) {
  const Json parsed = read_json_file(path);
  return Tokenizer({parsed, path.string()}, config, max_size);
}

Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;

Tokenizer::~Tokenizer() = default;

std::vector<Token> Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  if (!is_utf8(text)) refuse("the text is not valid UTF-8");
  const Parts& parts = *parts_;
  std::vector<Token> tokens;
  if (options.add_special_tokens) tokens = parts.prefix;
  const auto encode_words = [&](std::string_view plain, bool starts_text) {
    parts.split(plain, starts_text, [&](std::string_view word) {
      if (std::ssize(word) > kMaxWordBytes) {
        refuse(
            "the text holds a word or a run of spaces longer than the limit of {}: break it up, or "
            "leave it out",
            format_bytes(kMaxWordBytes));
      }
      parts.bpe.encode(word, tokens);
      return std::ssize(tokens) <= options.stop_after;
    });
  };
  const ByteRange whole{0, text.size()};
  const std::span<const ByteRange> quoted =
      options.match_special ? options.quoted : std::span(&whole, 1);
  split_on(parts.added_before_nfc, text, quoted, options.stop_after, tokens,
           [&](ByteRange stretch) {
             std::string_view plain = text.substr(stretch.begin, stretch.end - stretch.begin);
             QuotedText normal{.quoted = ranges_within(quoted, stretch)};
             if (std::optional<QuotedText> changed = parts.normalise(plain, normal.quoted)) {
               normal = std::move(*changed);
               plain = normal.text;
             }
             split_on(parts.added_after_nfc, plain, normal.quoted, options.stop_after, tokens,
                      [&](ByteRange words) {
                        encode_words(plain.substr(words.begin, words.end - words.begin),
                                     stretch.begin + words.begin == 0);
                      });
           });
  if (options.add_special_tokens)
    tokens.insert(tokens.end(), parts.suffix.begin(), parts.suffix.end());
  return tokens;
}

std::string Tokenizer::decode(std::span<const Token> tokens) const {
  std::string joined;
  for (const Token token : tokens) joined += bytes(token);
  return repair_utf8(joined);
}

Token Tokenizer::size() const { return parts_->size; }

Token Tokenizer::size_in_file() const { return parts_->size_in_file; }

std::string_view Tokenizer::bytes(Token token) const {
  for (const auto* table : {&parts_->added_bytes, &parts_->bpe.token_bytes()}) {
    if (token < std::ssize(*table) && !(*table)[token].empty()) return (*table)[token];
  }
  return {};
}

bool Tokenizer::is_special(Token token) const {
  return token < std::ssize(parts_->special) && parts_->special[token];
}

std::optional<Token> Tokenizer::find_added(std::string_view content) const {
  const auto found = parts_->added_ids.find(content);
  return found == parts_->added_ids.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace sfi
