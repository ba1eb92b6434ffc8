// Sampling over one member's part of the vocabulary.
#include <array>

#include "kernels/cpu/plain_device.h"
#include "kernels/cpu/row_math.h"
#include "kernels/cpu/sampling.h"

namespace sfi::cpu {
namespace {

class RowShare {
 public:
  RowShare(const SampleShareArgs& args, int64_t index) : args_(args), index_(index) {}

  void survey() const {
    if (row_.sampling.logprobs) {
      own_.lse = static_cast<float>(log_normaliser(logits_));
      own_.num_top =
          find_likeliest(logits_.first(args_.num_tokens), row_.sampling.num_top_logprobs, own_.top);
      for (int i = 0; i < own_.num_top; ++i) own_.top[i].token += args_.first_token;
    }
    if (args_.has_token(row_.given)) {
      offer(row_.given, 0);
    } else if (row_.given >= 0 || args_.num_tokens == 0) {
      offer(args_.first_token, kMinusInfinity);
    } else {
      if (row_.is_edited()) {
        std::copy_n(logits_.begin(), weights_.size(), weights_.begin());
        edit_logits(row_, args_.edits.address(), args_.masks.address(), args_.first_token,
                    weights_);
      }
      const Token best = most_likely(edited());
      offer(args_.first_token + best, edited()[best]);
    }
  }

  void weigh() const {
    if (!row_.draws()) return;
    const auto highest =
        static_cast<float>(args_.sample_of(args_.best_member(index_), index_).merit);
    weigh_logits(edited(), highest, row_.sampling.temperature, weights_);
    cutoff_ = {};
  }

  void count() const {
    if (!Cutoff::takes_pass(row_, args_.pass)) return;
    std::array<Cutoff::Mass, Cutoff::kBins> bins{};
    const Cutoff cutoff = cutoff_;
    const int pass = args_.pass;
    for (const float weight : weights_) {
      if (const int bin = cutoff.bin_of(weight, pass); bin >= 0)
        bins[bin] += Cutoff::mass_of(weight, pass);
    }
    std::ranges::copy(bins, args_.bins_of(args_.member, index_));
  }

  void narrow() const {
    if (!Cutoff::takes_pass(row_, args_.pass)) return;
    std::array<Cutoff::Mass, Cutoff::kBins> bins{};
    for (int64_t member = 0; member < args_.num_members(); ++member) {
      for (int bin = 0; bin < Cutoff::kBins; ++bin) bins[bin] += args_.bins_of(member, index_)[bin];
    }
    cutoff_.narrow(row_.sampling, args_.pass, bins.data());
  }

  // Logits that are not finite leave no weights, and then the likeliest token stands.
  void draw() const {
    if (!row_.draws()) return;
    const float least = std::max(std::bit_cast<float>(cutoff_.least), row_.sampling.min_p);
    const RaceWinner winner = run_race(row_, args_.first_token, weights_, least, {own_.token});
    const bool stands = winner.has_run() || args_.best_member(index_) == args_.member;
    offer(winner.token, stands ? -winner.time : kMinusInfinity);
  }

 private:
  std::span<const float> edited() const {
    return row_.is_edited() ? weights_ : logits_.first(weights_.size());
  }

  void offer(Token token, double merit) const {
    own_.merit = merit;
    own_.token = token;
    own_.logit = logits_[token - args_.first_token];
  }

  const SampleShareArgs& args_;
  const int64_t index_;
  const SampleRow& row_ = args_.rows.address()[index_];
  const std::span<const float> logits_{row_of(args_.logits, index_),
                                       static_cast<size_t>(args_.logits.stride)};
  const std::span<float> weights_{args_.weights_of(index_), static_cast<size_t>(args_.num_tokens)};
  Cutoff& cutoff_ = args_.cutoffs.address()[index_];
  ShareSample& own_ = args_.sample_of(args_.member, index_);
};

}  // namespace

void PlainDevice::sample_share(const SampleShareArgs& args) {
  constexpr std::array kStages{&RowShare::survey, &RowShare::weigh, &RowShare::count,
                               &RowShare::narrow, &RowShare::draw};
  threads_.for_each(args.logits.count, [&](int64_t index, Scratch&) {
    (RowShare(args, index).*kStages.at(static_cast<size_t>(args.stage)))();
  });
}

}  // namespace sfi::cpu
