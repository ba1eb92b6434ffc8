#include "worker/decoding/decoder.h"

#include <algorithm>

namespace sfi {

Decoder::Decoder(const Admission& admission, SharedEdits edits, const Vocabulary& vocabulary,
                 const Grammar* grammar, Group& group)
    : id_(admission.sequence),
      settings_(admission.settings),
      replayed_(admission.replayed),
      vocabulary_(&vocabulary),
      group_(&group),
      edits_(settings_.penalties, std::move(edits)) {
  edits_.ban(vocabulary.banned, admission.prompt_tail);
  if (grammar != nullptr) matcher_.emplace(*grammar);
}

// Adds the sampling request for the token that follows `num_ahead` unchecked drafts.
void Decoder::add_sample(int32_t position, size_t num_ahead, const LogitEdits& edits,
                         Forward::Input& input) {
  const size_t index = num_generated_ + num_ahead;
  const std::vector<LogitEdit> own = edits.edits();
  // A request's choices often have the same edits as the row before.
  if (own.size() > input.edits.size() ||
      !std::equal(own.rbegin(), own.rend(), input.edits.rbegin()))
    input.edits.insert(input.edits.end(), own.begin(), own.end());
  input.samples.push_back(
      {settings_.sampling, position, index < replayed_.size() ? replayed_[index] : -1,
       static_cast<int32_t>(input.edits.size() - own.size()), static_cast<int32_t>(own.size())});
  const auto first_word = static_cast<int32_t>(input.masks.size());
  if (matcher_ && index >= replayed_.size() && matcher_->append_mask(input.masks))
    input.samples.back().first_mask_word = first_word;
}

void Decoder::add_fast_sample(Forward::Input& input) {
  add_sample(next_position_, num_drafted_, draft_edits_ ? *draft_edits_ : edits_, input);
  if (is_exact()) input.samples.back().sampling.logprobs = false;  // clients never see drafts
}

// Sampling noise depends on the position, so a draft and the row that checks it get the same noise.
void Decoder::add_slow_samples(const Span& span, std::span<const Token> drafts,
                               Forward::Input& input) {
  const int32_t first = span.end_position() - 1 - span.num_drafts;
  if (matcher_) matcher_->forget_drafts();
  add_sample(first, 0, edits_, input);
  if (drafts.empty()) return;
  LogitEdits edits = edits_;
  for (int32_t i = 0; i < span.num_drafts; ++i) {
    edits.note_generated(drafts[i]);
    // The masks after a draft that the grammar refuses are wrong, but those rows are never used.
    if (matcher_) matcher_->accept_draft(drafts[i]);
    add_sample(first + i + 1, i + 1, edits, input);
  }
}

bool Decoder::ends(Token token) const {
  return (!settings_.ignore_eos || matcher_) &&
         std::ranges::count(vocabulary_->end_tokens, token) > 0;
}

// `position` is that of the new token, not of the row that sampled it.
GeneratedToken Decoder::generate(const Sampled& sampled, int32_t position, bool slow) {
  GeneratedToken generated{.sequence = id_, .position = position, .sampled = sampled, .slow = slow};
  if (++num_generated_ == settings_.max_tokens) generated.finish = Finish::length;
  if (ends(sampled.chosen.token)) generated.finish = Finish::end_token;
  if (matcher_ && !group_->all_say(matcher_->accept(sampled.chosen.token)))
    generated.finish = Finish::dead_end;
  edits_.note_generated(sampled.chosen.token);
  return generated;
}

void Decoder::move_on(GeneratedToken& token, bool next_is_slow) {
  token.next_is_slow = next_is_slow;
  next_token_ = token.sampled.chosen.token;
  next_position_ = token.position;
  takes_fast_step_ = token.finish == Finish::none && !next_is_slow;
}

GeneratedToken Decoder::draft(const Sampled& sampled) {
  const Token token = sampled.chosen.token;
  if (!draft_edits_) draft_edits_ = edits_;
  draft_edits_->note_generated(token);
  GeneratedToken drafted{
      .sequence = id_, .position = next_position_ + 1, .sampled = sampled, .is_draft = true};
  const bool is_allowed = !matcher_ || group_->all_say(matcher_->accept_draft(token));
  move_on(drafted, ++num_drafted_ == drafts_wanted_ || ends(token) || !is_allowed);
  return drafted;
}

GeneratedToken Decoder::take_fast(const Sampled& sampled, bool drops_context) {
  if (is_exact()) return draft(sampled);

  GeneratedToken token = generate(sampled, next_position_ + 1, false);

  token.approximated = drops_context;
  move_on(token,
          trigger_.advance(vocabulary_->boundaries[sampled.chosen.token], settings_.options));
  return token;
}

std::vector<GeneratedToken> Decoder::take_slow(const Span& span, std::span<const Token> drafts,
                                               std::span<const Sampled> sampled) {
  num_drafted_ = 0;
  draft_edits_.reset();
  std::vector<GeneratedToken> tokens;
  do {
    const size_t i = tokens.size();
    const int32_t position = span.end_position() - span.num_drafts + static_cast<int32_t>(i);
    tokens.push_back(
        generate(sampled[i], position, i == drafts.size() || sampled[i].chosen.token != drafts[i]));
  } while (!tokens.back().slow && tokens.back().finish == Finish::none);

  GeneratedToken& last = tokens.back();
  // The slow step that checks the drafts adds a token of its own.
  drafts_wanted_ = std::min(span.drafts_wanted, settings_.max_tokens - num_generated_ - 1);
  move_on(last, is_exact() ? drafts_wanted_ <= 0
                           : trigger_.advance(vocabulary_->boundaries[last.sampled.chosen.token],
                                              settings_.options));
  return tokens;
}

}  // namespace sfi
