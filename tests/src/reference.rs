//! What each named collective gives, straight from its definition.

use oxccl::Collective;

use crate::Case;

/// Each rank's output. That of a rank which has none is to be ignored.
pub fn by_definition(case: &Case, inputs: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let share = case.share_bytes();
    let share_of = |buffer: &[u8], index: usize| buffer[index * share..][..share].to_vec();
    let mut total = inputs[0].clone();
    if case.collective.has_operator() {
        for input in &inputs[1..] {
            case.op.combine(case.data_type, &mut total, input);
        }
    }
    let output = |rank| match case.collective {
        Collective::AllReduce | Collective::Reduce => total.clone(),
        Collective::ReduceScatter => share_of(&total, rank),
        Collective::AllGather | Collective::Gather => inputs.concat(),
        Collective::Broadcast => inputs[case.root].clone(),
        Collective::Scatter => share_of(&inputs[case.root], rank),
        Collective::AllToAll => {
            let shares = inputs.iter().map(|input| share_of(input, rank));
            shares.collect::<Vec<_>>().concat()
        }
        other => panic!("only its steps define a {other} collective"),
    };
    (0..inputs.len()).map(output).collect()
}
