// A parsed template. The parser bounds its height, so whatever walks or frees it may recurse.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "text/jinja/builtin.h"
#include "text/jinja/operators.h"

namespace sfi::jinja {

// The variable through which the filters of a `set` or `filter` block read its body.
inline constexpr std::string_view kBodyVariable = "<body>";

struct Expression {
  // Each comment lists the operands.
  enum class Kind : uint8_t {
    constant,
    variable,
    list,          // the elements
    tuple,         // the elements
    dict,          // key, value, key, value, ...
    attribute,     // the owner
    item,          // the owner, the key
    slice,         // the owner, start, stop, step
    call,          // the function, the arguments
    builtin,       // the input of a filter or test, the arguments
    negative,      // the number
    positive,      // the number
    logical_not,   // the condition
    logical_and,   // left, right
    logical_or,    // left, right
    arithmetic,    // left, right
    comparison,    // one more than there are operators
    conditional,   // if true, the condition, and perhaps if false
    named,         // the value of a named argument, or any default of a parameter
    spread,        // the list after *
    spread_named,  // the dict after **
  };

  Kind kind = Kind::constant;
  int line = 0;
  int height = 1;
  Value value;  // a constant; or the name of a variable, attribute, argument or parameter
  std::vector<Expression> operands;
  std::vector<Operator> operators;
  const Builtin* builtin = nullptr;

  std::string_view name() const { return value.as_text().view(); }
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  // Each comment lists the expressions, and then the blocks.
  enum class Kind : uint8_t {
    print,          // the value
    branch,         // the conditions; a block for each, and perhaps `else`
    loop,           // the target, the sequence, and perhaps a condition; the body, `else`
    loop_break,     //
    loop_continue,  //
    set,            // the target, the value
    set_block,      // the target, the filters; the body
    filter_block,   // the filters; the body
    with,           // target, value, target, value, ...; the body
    macro,          // the name, the parameters; the body
    call_block,     // the call, the parameters; the body
  };

  Kind kind = Kind::print;
  int line = 0;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
  bool recursive = false;  // of a loop
  // Which of Jinja's special variables the body of a macro or call block reads.
  bool reads_varargs = false;
  bool reads_kwargs = false;
  bool reads_caller = false;
};

}  // namespace sfi::jinja
