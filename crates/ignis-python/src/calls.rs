//! Turns Python's arguments into collectives.

#![forbid(unsafe_code)]

use ignis::dynamic::{self, Call, Communicator, Counts, ElementType, Region, Regions, Work};
use ignis::{DataType, Op};
use pyo3::prelude::*;

use crate::error::invalid;
use crate::view::{View, through_arrays};
use crate::waiting::duration;
use crate::{element, natural};

type Any<'py> = Bound<'py, PyAny>;

/// Names a collective. Python makes one for each, so that no call has to read a name.
#[pyclass(frozen, module = "ignis._native")]
pub struct Collective(pub dynamic::Collective);

#[pymethods]
impl Collective {
    #[new]
    fn new(name: &str) -> PyResult<Self> {
        let found = dynamic::Collective::ALL.into_iter().find(|known| known.to_string() == name);
        found.map(Self).ok_or_else(|| invalid(format!("{name:?} is not a collective")))
    }
}

type Named<'py> = Bound<'py, Collective>;
type Maybe<'py> = Option<Any<'py>>;
/// `_native.pyi` names the fields.
type Arguments<'py> = (
    Named<'py>,
    Maybe<'py>,
    Maybe<'py>,
    bool,
    Any<'py>,
    Any<'py>,
    Maybe<'py>,
    Option<f64>,
    Option<f64>,
    Maybe<'py>,
);

/// A call, and the views that keep its memory in place.
pub type Held = (Work, Vec<View>);

pub fn view(comm: &Communicator, object: &Any<'_>, is_written: bool, stream: usize) -> PyResult<View> {
    let view = View::of(object, stream)?;
    match (view.on_gpu, comm.has_gpu()) {
        (true, false) => Err(invalid("the buffer is on a GPU; use a communicator from `for_device`")),
        (false, true) => Err(invalid("the buffer is in host memory, but the communicator is for a GPU")),
        _ if is_written => view.for_writing(object),
        _ => Ok(view),
    }
}

/// A reduction knows the pairs of `ignis.located` by their fields' names. Other calls move them as any structure.
fn with_locations(view: View, object: &Any<'_>) -> PyResult<View> {
    if view.element.size() != 16 || view.element.carrier() != DataType::U8 {
        return Ok(view);
    }
    let number: Option<(u8, usize)> = through_arrays("located_number", object)?.extract()?;
    let located =
        number.and_then(|(code, size)| ElementType::located(element::of_code(code, size).native()?));
    Ok(View { element: located.unwrap_or(view.element), ..view })
}

/// Returns a collective, and the views that keep its memory in place.
pub fn collective(comm: &Communicator, arguments: &Any<'_>, stream: usize) -> PyResult<(Call, Vec<View>)> {
    let (collective, input, output, in_place, op, root, counts, factor, timeout, compression): Arguments<'_> =
        arguments.extract()?;
    let (collective, root) = (collective.get().0, natural("root", &root)?);
    let timeout = timeout.map(duration).transpose()?;
    if collective == dynamic::Collective::Barrier {
        return Ok((Call { timeout, ..Call::barrier() }, Vec::new()));
    }
    let is_written = collective.writes(root == comm.host().rank(), in_place);
    let operand = |object: Any<'_>, is_written| {
        let view = view(comm, &object, is_written, stream)?;
        if collective.reduces() { with_locations(view, &object) } else { Ok(view) }
    };
    let input = input.map(|input| operand(input, in_place && is_written)).transpose()?;
    let output = output.map(|output| operand(output, is_written)).transpose()?;
    let [from, into] = [&input, &output].map(|side| side.as_ref().map_or(Region::EMPTY, View::region));
    let regions = if in_place { Regions::InPlace(from) } else { Regions::Apart(from, into) };
    let mut views: Vec<View> = input.into_iter().chain(output).collect();
    let element = match &views[..] {
        [] => return Err(invalid(format!("{collective} was given no buffer"))),
        [input, output] if input.element != output.element => {
            let name =
                |view: &View| view.element.native().map_or(view.element.to_string(), |it| format!("{it:?}"));
            let (input, output) = (name(input), name(output));
            return Err(invalid(format!("the input holds {input}, but the output {output}")));
        }
        [first, ..] => first.element,
    };
    let mut call = Call {
        op: if collective.reduces() { element::op(element, op.extract()?)? } else { Op::Sum },
        root,
        uneven: counts.map(|counts| uneven(&counts)).transpose()?,
        factor: factor.map(|factor| element::factor(element, factor)).transpose()?,
        timeout,
        ..Call::new(collective, element, regions)
    };
    if let Some(compression) = compression {
        let (name, residual): (Any<'_>, Maybe<'_>) = compression.extract()?;
        let text: &str =
            name.extract().map_err(|_| invalid(format!("compress is {name:?}; use \"int8\" or None")))?;
        call.compression = Some(text.parse().map_err(|error: ignis::Error| invalid(error.to_string()))?);
        if let Some(residual) = residual.map(|residual| view(comm, &residual, true, stream)).transpose()? {
            if residual.element != DataType::F32.into() {
                return Err(invalid(format!("the residual holds {}, but must hold f32", residual.element)));
            }
            call.residual = residual.region();
            views.push(residual);
        }
    }
    Ok((call, views))
}

fn uneven(lists: &Any<'_>) -> PyResult<Box<Counts>> {
    let read = |side: usize| -> PyResult<Vec<usize>> {
        let count = |count: PyResult<Any<'_>>| natural("count", &count?);
        // This reads one more count than is ever right, so that an endless iterator is refused.
        lists.get_item(side)?.try_iter()?.take(dynamic::MOST_RANKS + 1).map(count).collect()
    };
    Ok(Box::new(Counts { counts: read(0)?, receive_counts: read(1)? }))
}
