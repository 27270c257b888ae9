//! Changes a template on its way through minijinja's compiler, so that its numbers are exact and
//! each step that could be costly goes through our own version of it.

use minijinja::machinery::{self, Instruction, Instructions, Token};
use minijinja::{Environment, Value};

use super::budget::{self, failure};
use super::number;

/// The function that stands for a literal with a fraction.
const EXACT: &str = "_exact";

/// Tells minijinja to find a filter by its name each time.
const UNCACHED: u8 = u8::MAX;

/// minijinja names the comparisons of `a < b < c` by their `Debug` form only.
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
    environment.add_filter("(kept)", |value: Value| budget::size_of(&value).map(|_| value));
    environment
        .add_filter("(listed)", |value: Value| budget::build_list_of(&value).map(|()| value));
}

/// Turns `19.90` into a call with its digits, before the parser would round it to a float.
pub fn exact_literals(source: &str, is_expression: bool) -> String {
    let mut exact = String::new();
    let mut copied = 0;
    let tokens = machinery::tokenize(source, is_expression, Default::default(), Default::default());
    // What cannot be read is left for the parser to explain.
    for (token, span) in tokens.map_while(Result::ok) {
        if let Token::Float(_) = token {
            let literal = span.start_offset as usize..span.end_offset as usize;
            exact += &source[copied..literal.start];
            copied = literal.end;
            let call = format!("{EXACT}('{}')", source[literal].replace('_', ""));
            // The parser would negate the function and then call the result.
            exact += &if exact.trim_end().ends_with('-') { format!("({call})") } else { call };
        }
    }
    exact + &source[copied..]
}

/// The parser reads `-after.price` as `(-after).price`, which could only fail.
pub fn negate_last(instructions: &mut Instructions<'static>) {
    let mut index = 0;
    while let Some(instruction) = instructions.get(index) {
        if let (Instruction::Neg, Some(member @ Instruction::GetAttr(_))) =
            (instruction, instructions.get(index + 1).cloned())
        {
            for (index, step) in [(index, member), (index + 1, Instruction::Neg)] {
                instructions.get_mut(index).into_iter().for_each(|it| *it = step.clone());
            }
        }
        index += 1;
    }
}

pub fn redirect(instructions: &mut Instructions<'static>) {
    let end = instructions.add(Instruction::Jump(u32::MAX));
    for index in 0..end {
        let Some(mut steps) = instructions.get(index).and_then(replacement) else { continue };
        // Several instructions go behind the end, where they disturb no jump.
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
        // Only what passes the formatter is counted.
        EmitRaw(text) => vec![LoadConst(Value::from_safe_string((*text).to_owned())), Emit],
        // A namespace and a recursion are the ways to carry a growing value on.
        SetAttr(name) => vec![Swap, filter("(kept)", 1), Swap, SetAttr(name)],
        BuildList(_) | BuildMap(_) => vec![instruction.clone(), filter("(kept)", 1)],
        // A loop with no flags gathers the items that pass the `if` of a `for`.
        PushLoop(0) | UnpackList(_) => vec![filter("(listed)", 1), instruction.clone()],
        _ => return None,
    })
}
