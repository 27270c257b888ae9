//! Changes a template on its way through minijinja's compiler, so that its numbers are exact and
//! each step that could be costly calls our own version, which enforces the limits in [`budget`].

use minijinja::machinery::{self, Instruction, Instructions, Token};
use minijinja::{Environment, Value};

use super::budget::failure;
use super::measure;
use super::number;

/// The function that replaces a literal with a fraction: `19.90` becomes `_exact('19.90')`.
const EXACT: &str = "_exact";

/// The filter cache index that makes minijinja look a filter up by its name each time.
const UNCACHED: u8 = u8::MAX;

/// The symbol for each comparison in `a < b < c`, which minijinja exposes only as `Debug` text.
const CHAINED: [(&str, &str); 8] = [
    ("Eq", "=="),
    ("Ne", "!="),
    ("Lt", "<"),
    ("Lte", "<="),
    ("Gt", ">"),
    ("Gte", ">="),
    ("In", "in"),
    ("NotIn", "not in"),
];

pub fn install(environment: &mut Environment<'static>) {
    environment.add_function(EXACT, |text: &str| {
        number::parse(text).ok_or_else(|| failure(format!("{text:.40} is out of range")))
    });
    environment.add_filter("(measured)", |value: Value| measure::size_of(&value).map(|_| value));
    environment
        .add_filter("(listed)", |value: Value| measure::build_list_of(&value).map(|()| value));
}

/// Rewrites the parts of a template's text that minijinja's parser would get wrong.
pub fn prepare_source(source: &str, is_expression: bool) -> String {
    let tokens = machinery::tokenize(source, is_expression, Default::default(), Default::default());
    // Text that cannot be tokenized is left for the parser to report.
    let (tokens, spans): (Vec<_>, Vec<_>) = tokens.map_while(Result::ok).unzip();
    let mut closing = vec![0; tokens.len()];
    let mut prepared = String::new();
    let mut copied = 0;
    for (at, (token, span)) in tokens.iter().zip(&spans).enumerate() {
        let start = span.start_offset as usize;
        let end = span.end_offset as usize;
        let replacement = match token {
            // The parser would round `19.90` to a float.
            Token::Float(_) => format!("{EXACT}('{}')", source[start..end].replace('_', "")),
            // The compiler would divide two constants itself, as floats.
            Token::Div => format!("* {EXACT}('1') /"),
            // The parser reads `-after['a']` as `(-after)['a']`, and `-f(x)` as `(-f)(x)`.
            Token::Minus => {
                let Some(length) = operand_length(&tokens[at + 1..]) else { continue };
                closing[at + length] += 1;
                "-(".to_owned()
            }
            _ if closing[at] > 0 => source[start..end].to_owned(),
            _ => continue,
        };
        prepared.extend([&source[copied..start], &replacement, &")".repeat(closing[at])]);
        copied = end;
    }
    prepared + &source[copied..]
}

/// How many leading tokens make up one value, with its attributes, subscripts and calls.
fn operand_length(tokens: &[Token<'_>]) -> Option<usize> {
    use Token::*;
    let bracketed = |start: usize| {
        let mut depth = 0;
        let closes = |token: &Token<'_>| {
            depth += i32::from(matches!(token, ParenOpen | BracketOpen | BraceOpen));
            depth -= i32::from(matches!(token, ParenClose | BracketClose | BraceClose));
            depth == 0
        };
        tokens[start..].iter().position(closes).map(|last| last + 1)
    };
    let mut length = match tokens.first()? {
        Ident(_) | Float(_) => 1,
        Str(_) | String(_) => {
            tokens.iter().take_while(|it| matches!(it, Str(_) | String(_))).count()
        }
        ParenOpen | BracketOpen | BraceOpen => bracketed(0)?,
        _ => return None,
    };
    loop {
        length += match tokens[length..] {
            [Dot, Ident(_) | Int(_), ..] => 2,
            [ParenOpen | BracketOpen, ..] => bracketed(length)?,
            _ => return Some(length),
        };
    }
}

/// Replaces each operator and each costly instruction by a call of one of our filters.
pub fn redirect(instructions: &mut Instructions<'static>) {
    let end = instructions.add(Instruction::Jump(u32::MAX));
    for index in 0..end {
        let Some(mut steps) = instructions.get(index).and_then(replacement) else { continue };
        // A replacement of several instructions is appended and jumped to, so no jump target moves.
        if steps.len() > 1 {
            steps.push(Instruction::Jump(index + 1));
            let start = steps.drain(..).map(|step| instructions.add(step)).min();
            steps.extend(start.map(Instruction::Jump));
        }
        if let Some((instruction, step)) = instructions.get_mut(index).zip(steps.pop()) {
            *instruction = step;
        }
    }
}

fn replacement(instruction: &Instruction<'static>) -> Option<Vec<Instruction<'static>>> {
    use Instruction::*;
    let filter = |name, arguments| ApplyFilter(name, Some(arguments), UNCACHED);
    let operator = |symbol| vec![filter(symbol, 2)];
    Some(match instruction {
        Eq => operator("=="),
        Ne => operator("!="),
        Lt => operator("<"),
        Lte => operator("<="),
        Gt => operator(">"),
        Gte => operator(">="),
        In => operator("(in)"),
        Add => operator("+"),
        Sub => operator("-"),
        Mul => operator("*"),
        Div => operator("/"),
        IntDiv => operator("//"),
        Rem => operator("%"),
        Pow => operator("**"),
        StringConcat => operator("~"),
        Neg => vec![filter("(negate)", 1)],
        Slice => vec![filter("(slice)", 4)],
        CompareAndPreserve(kind) => {
            let kind = format!("{kind:?}");
            let (_, symbol) = CHAINED.into_iter().find(|(name, _)| *name == kind)?;
            vec![LoadConst(symbol.into()), filter("(chained)", 3), UnpackList(2)]
        }
        // Only output that goes through the formatter counts against the budget.
        EmitRaw(text) => vec![LoadConst(Value::from_safe_string((*text).to_owned())), Emit],
        // A value can keep growing only through a namespace or recursion, so check its size here.
        SetAttr(name) => vec![Swap, filter("(measured)", 1), Swap, SetAttr(name)],
        BuildList(_) | BuildMap(_) => vec![instruction.clone(), filter("(measured)", 1)],
        // A loop with no flags gathers the items that pass the `if` of a `for`.
        PushLoop(0) | UnpackList(_) => vec![filter("(listed)", 1), instruction.clone()],
        _ => return None,
    })
}
