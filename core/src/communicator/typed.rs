//! The safe layer: collectives on cudarc's slices and streams.

use std::sync::Arc;

use cudarc::driver::{CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceRepr};

use super::Communicator;
use crate::call::buffers_used;
use crate::{Call, Collective, DataType, Direction, Error, ReduceOp, Scalar, Transfer};

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that collectives can carry.
pub trait Element: DeviceRepr + Copy + sealed::Sealed {
    /// The matching type on the device.
    const DATA_TYPE: DataType;

    /// The value as the scalar of a [`ReduceOp::PreMulSum`].
    fn to_scalar(self) -> Scalar;
}

macro_rules! elements {
    ($($type:ty: $data_type:ident, $to_bits:expr;)*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DATA_TYPE: DataType = DataType::$data_type;

            fn to_scalar(self) -> Scalar {
                Scalar::from_bytes(Self::DATA_TYPE, &$to_bits(self).to_le_bytes())
                    .expect("each type is as long as its DataType")
            }
        }
    )*};
}
elements! {
    i8: I8, i8::cast_unsigned;
    u8: U8, u8::from;
    i32: I32, i32::cast_unsigned;
    u32: U32, u32::from;
    i64: I64, i64::cast_unsigned;
    u64: U64, u64::from;
    half::f16: F16, half::f16::to_bits;
    f32: F32, f32::to_bits;
    f64: F64, f64::to_bits;
    half::bf16: Bf16, half::bf16::to_bits;
    float8::F8E4M3: F8E4M3, |value: float8::F8E4M3| value.to_bits();
    float8::F8E5M2: F8E5M2, |value: float8::F8E5M2| value.to_bits();
}

/// One rank's buffers for a collective.
///
/// Their lengths give the count. A buffer that a rank does not use, off the root, may have any
/// length, 0 included.
pub enum Data<'a, T> {
    /// An input, which stays as it is, and an output.
    Apart(CudaView<'a, T>, CudaViewMut<'a, T>),
    /// The larger of the two buffers, with the rank's own share of it as the smaller.
    InPlace(CudaViewMut<'a, T>),
}

/// One transfer of [`Communicator::exchange`].
pub enum Exchange<'a, T> {
    /// Sends the slice to this rank.
    Send(CudaView<'a, T>, usize),
    /// Fills the slice from this rank.
    Recv(CudaViewMut<'a, T>, usize),
}

/// Each of these enqueues on `stream` and returns at once. To capture them into a graph, first turn
/// off cudarc's event tracking, whose events would reach outside the capture.
impl Communicator {
    /// Gives every rank the reduction of all inputs.
    pub fn all_reduce<T: Element>(
        &mut self,
        data: Data<T>,
        op: ReduceOp,
        stream: &Arc<CudaStream>,
    ) -> Result<(), Error> {
        self.collective(Collective::AllReduce, data, op, 0, stream)
    }

    /// Gives every rank all inputs, in rank order.
    pub fn all_gather<T: Element>(
        &mut self,
        data: Data<T>,
        stream: &Arc<CudaStream>,
    ) -> Result<(), Error> {
        self.collective(Collective::AllGather, data, ReduceOp::Sum, 0, stream)
    }

    /// Gives rank r share r of the reduction of all inputs.
    pub fn reduce_scatter<T: Element>(
        &mut self,
        data: Data<T>,
        op: ReduceOp,
        stream: &Arc<CudaStream>,
    ) -> Result<(), Error> {
        self.collective(Collective::ReduceScatter, data, op, 0, stream)
    }

    /// Gives every rank the root's input.
    pub fn broadcast<T: Element>(
        &mut self,
        data: Data<T>,
        root: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<(), Error> {
        self.collective(Collective::Broadcast, data, ReduceOp::Sum, root, stream)
    }

    /// Gives the root the reduction of all inputs.
    pub fn reduce<T: Element>(
        &mut self,
        data: Data<T>,
        op: ReduceOp,
        root: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<(), Error> {
        self.collective(Collective::Reduce, data, op, root, stream)
    }

    /// Gives rank r share r of every input, in rank order.
    pub fn all_to_all<T: Element>(
        &mut self,
        data: Data<T>,
        stream: &Arc<CudaStream>,
    ) -> Result<(), Error> {
        self.collective(Collective::AllToAll, data, ReduceOp::Sum, 0, stream)
    }

    /// Gives the root all inputs, in rank order.
    pub fn gather<T: Element>(
        &mut self,
        data: Data<T>,
        root: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<(), Error> {
        self.collective(Collective::Gather, data, ReduceOp::Sum, root, stream)
    }

    /// Gives rank r share r of the root's input.
    pub fn scatter<T: Element>(
        &mut self,
        data: Data<T>,
        root: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<(), Error> {
        self.collective(Collective::Scatter, data, ReduceOp::Sum, root, stream)
    }

    /// Runs the first loaded `custom` schedule that matches.
    pub fn custom<T: Element>(
        &mut self,
        data: Data<T>,
        op: ReduceOp,
        stream: &Arc<CudaStream>,
    ) -> Result<(), Error> {
        self.collective(Collective::Custom, data, op, 0, stream)
    }

    /// Sends and receives, all making progress together. Those between two ranks pair up in order.
    pub fn exchange<T: Element>(
        &mut self,
        group: &mut [Exchange<T>],
        stream: &Arc<CudaStream>,
    ) -> Result<(), Error> {
        self.check_stream(stream)?;
        let (mut transfers, mut guards) = (Vec::new(), Vec::new());
        for exchange in group {
            let (direction, peer, length, (address, guard)) = match exchange {
                Exchange::Send(view, peer) => {
                    (Direction::Send, *peer, view.len(), view.device_ptr(stream))
                }
                Exchange::Recv(view, peer) => (
                    Direction::Recv,
                    *peer,
                    view.len(),
                    view.device_ptr_mut(stream),
                ),
            };
            transfers.push(Transfer {
                direction,
                peer,
                address,
                bytes: length * size_of::<T>(),
            });
            guards.push(guard);
        }
        // SAFETY: the views give the lengths, and their guards order later uses of the memory after
        // the stream's work.
        unsafe { self.enqueue_transfers(&transfers, stream.cu_stream()) }
    }

    fn collective<T: Element>(
        &mut self,
        collective: Collective,
        mut data: Data<T>,
        op: ReduceOp,
        root: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<(), Error> {
        if let ReduceOp::PreMulSumAt(_) = op {
            let text = "a scalar's address cannot be checked: only `enqueue` accepts one";
            return Err(Error::InvalidArgument(text.into()));
        }
        self.check_stream(stream)?;
        let count = self.count_of(collective, &data, root)?;
        let ((input, _input_guard), (output, _output_guard)) = match &mut data {
            Data::Apart(input, output) => {
                let (input, guard) = input.device_ptr(stream);
                ((input, Some(guard)), output.device_ptr_mut(stream))
            }
            Data::InPlace(buffer) => {
                let (start, guard) = buffer.device_ptr_mut(stream);
                let share = |index: usize| start + (index * count * size_of::<T>()) as u64;
                let (input, output) = collective.in_place_starts(self.rank());
                ((share(input), None), (share(output), guard))
            }
        };
        let data_type = T::DATA_TYPE;
        let call = Call {
            collective,
            input,
            output,
            count,
            data_type,
            op,
            root,
        };
        // SAFETY: `count_of` checked the lengths, and the guards order later uses after the call.
        unsafe { self.enqueue(&call, stream.cu_stream()) }
    }

    /// The count that the buffers' lengths agree on.
    fn count_of<T>(
        &self,
        collective: Collective,
        data: &Data<T>,
        root: usize,
    ) -> Result<usize, Error> {
        let ranks = self.ranks();
        let (uses_input, uses_output) = buffers_used(collective, self.rank() == root);
        let buffers = match data {
            Data::InPlace(buffer) => [Some((buffer.len(), collective.shares(ranks))), None],
            Data::Apart(input, output) => [
                uses_input.then_some((input.len(), collective.input_shares(ranks))),
                uses_output.then_some((output.len(), collective.output_shares(ranks))),
            ],
        };
        let buffers = || buffers.iter().flatten();
        let count = buffers()
            .next()
            .map_or(0, |(length, shares)| length / shares);
        match buffers().find(|(length, shares)| *length != count * shares) {
            None => Ok(count),
            Some((length, shares)) => Err(Error::InvalidArgument(format!(
                "{collective} on {ranks} ranks needs {shares} x {count} elements in a buffer that has {length}"
            ))),
        }
    }

    pub(super) fn check_stream(&self, stream: &CudaStream) -> Result<(), Error> {
        if self
            .backend
            .gpu()
            .is_none_or(|gpu| gpu.context().cu_ctx() != stream.context().cu_ctx())
        {
            return Err(Error::InvalidArgument(format!(
                "the stream is not on rank {}'s GPU",
                self.rank()
            )));
        }
        Ok(())
    }
}
