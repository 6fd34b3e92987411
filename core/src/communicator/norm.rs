//! All-reduce with a residual and RMSNorm for its epilogue.

use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, SyncOnDrop};
use float8::F8E4M3;
use oxccl_kernels::{Epilogue, Rows, Unfused};

use super::assignment::Assignment;
use super::{Communicator, Data, Element};
use crate::backend::LaunchKey;
use crate::selection::{CallOptions, Fusion, Selection};
use crate::{Call, Choice, Collective, Error, Fp8, Kernels, RmsNorm, Scaling, norm};

/// An [`RmsNorm`] on cudarc's slices.
pub struct Norm<'a, T> {
    /// A weight for each element of a row.
    pub weight: CudaView<'a, T>,
    /// What is added to each weight: 0, or 1 for Gemma.
    pub weight_bias: f32,
    /// What is added to each row's mean square.
    pub epsilon: f32,
    /// The residual, and where it goes with the sum added.
    pub residual: Option<Data<'a, T>>,
    /// A copy of the result in 8 bits.
    pub fp8: Option<Quantized<'a>>,
}

/// An [`Fp8`] on cudarc's slices.
pub enum Quantized<'a> {
    /// The output, and its one scale.
    Static(CudaViewMut<'a, F8E4M3>, CudaView<'a, f32>),
    /// The output, and where each row's scale goes.
    Dynamic(CudaViewMut<'a, F8E4M3>, CudaViewMut<'a, f32>),
}

/// Takes the addresses of a call's slices, once it has checked their lengths.
struct Slices<'a> {
    stream: &'a CudaStream,
    guards: Vec<SyncOnDrop<'a>>,
}

impl<'a> Slices<'a> {
    fn keep(
        &mut self,
        (name, needed): (&str, usize),
        length: usize,
        (address, guard): (u64, SyncOnDrop<'a>),
    ) -> Result<u64, Error> {
        self.guards.push(guard);
        let text = || format!("the {name} of a norm needs {needed} elements, and has {length}");
        (length == needed)
            .then_some(address)
            .ok_or_else(|| Error::InvalidArgument(text()))
    }

    fn read<T>(&mut self, need: (&str, usize), view: &'a CudaView<T>) -> Result<u64, Error> {
        self.keep(need, view.len(), view.device_ptr(self.stream))
    }

    fn write<T>(
        &mut self,
        need: (&str, usize),
        view: &'a mut CudaViewMut<T>,
    ) -> Result<u64, Error> {
        self.keep(need, view.len(), view.device_ptr_mut(self.stream))
    }

    fn both<T>(&mut self, need: (&str, usize), data: &'a mut Data<T>) -> Result<[u64; 2], Error> {
        Ok(match data {
            Data::Apart(from, to) => [self.read(need, from)?, self.write(need, to)?],
            Data::InPlace(buffer) => [self.write(need, buffer)?; 2],
        })
    }
}

impl Communicator {
    /// Sums all ranks' rows, adds the residual and normalises each row, as [`RmsNorm`] describes.
    pub fn all_reduce_norm<T: Element>(
        &mut self,
        mut data: Data<T>,
        mut norm: Norm<T>,
        stream: &Arc<CudaStream>,
    ) -> Result<(), Error> {
        self.check_stream(stream)?;
        let (count, length) = match &data {
            Data::Apart(input, _) => (input.len(), norm.weight.len()),
            Data::InPlace(buffer) => (buffer.len(), norm.weight.len()),
        };
        let guards = Vec::new();
        let mut slices = Slices { stream, guards };
        let mut call = Call::without_buffers(Collective::AllReduce, count, T::DATA_TYPE);
        [call.input, call.output] = slices.both(("output", count), &mut data)?;
        let weight = slices.read(("weight", length), &norm.weight)?;
        let mut raw = RmsNorm::new(length, weight, norm.epsilon);
        raw.weight_bias = norm.weight_bias;
        if let Some(residual) = &mut norm.residual {
            [raw.residual, raw.residual_out] =
                slices.both(("residual", count), residual)?.map(Some);
        }
        if let Some(fp8) = &mut norm.fp8 {
            let (output, scaling, scales) = match fp8 {
                Quantized::Static(to, scale) => {
                    (to, Scaling::Static, slices.read(("scale", 1), scale)?)
                }
                Quantized::Dynamic(to, scales) => {
                    let need = ("scale", count / length.max(1));
                    (to, Scaling::Dynamic, slices.write(need, scales)?)
                }
            };
            let output = slices.write(("FP8 output", count), output)?;
            raw.fp8 = Some(Fp8 {
                output,
                scaling,
                scales,
            });
        }
        // SAFETY: the lengths are checked, and the guards order later uses after the call.
        unsafe { self.enqueue_norm(&call, &raw, stream.cu_stream()) }
    }

    /// As [`Self::enqueue`], for an all-reduce whose output is the `norm` of its sums.
    ///
    /// The schedule and the sums are those of the plain call, and all ranks must give a norm.
    ///
    /// # Safety
    ///
    /// As for [`Self::enqueue`], with the norm's buffers too.
    pub unsafe fn enqueue_norm(
        &mut self,
        call: &Call,
        norm: &RmsNorm,
        stream: CUstream,
    ) -> Result<(), Error> {
        self.accepts_calls()?;
        let (call, epilogue) = self.checked_norm(call, norm)?;
        if call.count == 0 {
            return self.record_empty(&call);
        }
        norm::check_buffers(&call, norm)?;
        let mut buffers = call.buffers(self.rank, self.ranks())?;
        buffers.epilogue = Some(epilogue);
        let ready = self.record(
            &call,
            buffers,
            CallOptions::default(),
            Assignment::default(),
        )?;
        // SAFETY: the caller's promises.
        unsafe { self.launch(&mut [ready], stream) }
            .inspect_err(|error| self.monitor.fail_all(self.rank, error))
    }

    /// As [`Self::explain`], and whether the norm is in the all-reduce's kernel.
    pub fn explain_norm(&self, call: &Call, norm: &RmsNorm) -> Result<Choice, Error> {
        let (call, epilogue) = self.checked_norm(call, norm)?;
        if call.count == 0 {
            return self.explain(&call);
        }
        let selection =
            (self.selector).select_for(&call, CallOptions::default(), Some(epilogue.rows))?;
        let norm = Some(match self.fusion(epilogue.rows, &selection) {
            Err(reason) => Fusion::Behind(reason),
            _ if !epilogue.is_aligned(call.output) => Fusion::Behind(Unfused::Unaligned),
            _ => Fusion::Fused,
        });
        Ok(Choice {
            norm,
            ..self.choice_of(&call, &selection)
        })
    }

    /// As [`Self::prepare`], for the kernel that has the `norm` too.
    pub fn prepare_norm(&mut self, call: &Call, norm: &RmsNorm) -> Result<(), Error> {
        let (call, Epilogue { rows, .. }) = self.checked_norm(call, norm)?;
        let key = LaunchKey::new(&call, CallOptions::default()).with_rows(Some(rows));
        if let Some(specialised) = self.preload_as(&call, key)?.and_then(|it| it.specialised) {
            specialised.wait();
        }
        Ok(())
    }

    /// Refuses the arguments of a call as [`Self::enqueue_norm`] would, but makes no call.
    #[doc(hidden)]
    pub fn check_norm(&self, call: &Call, norm: &RmsNorm) -> Result<(), Error> {
        match self.checked_norm(call, norm)? {
            (call, _) if call.count > 0 => norm::check_buffers(&call, norm),
            _ => Ok(()),
        }
    }

    /// Whether the specialised kernel of `selection` can normalise `rows`.
    pub(super) fn fusion(&self, rows: Rows, selection: &Selection) -> Result<(), Unfused> {
        match self.settings().traces || self.settings().kernels == Kernels::General {
            true => Err(Unfused::Settings),
            false => rows.fusion(&selection.extent, &selection.cut),
        }
    }

    fn checked_norm(&self, call: &Call, norm: &RmsNorm) -> Result<(Call, Epilogue), Error> {
        let call = call.checked(self.rank, self.ranks())?;
        let epilogue = norm::checked(&call, norm)?;
        if let Some(gpu) = self.backend.gpu().filter(|_| norm.fp8.is_some()) {
            gpu.supports_fp8()?;
        }
        Ok((call, epilogue))
    }
}
