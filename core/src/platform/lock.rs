use core::cell::RefCell;
use core::marker::PhantomData;
use spin::mutex::{SpinMutex, SpinMutexGuard};

/// Mutual exclusion. The allocator never takes a lock that the same call already holds.
pub trait Lock<T> {
    /// Wraps a value.
    fn new(value: T) -> Self;

    /// Runs `action` under the lock.
    fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R;

    /// Runs `action` only if the lock can be had without waiting.
    fn try_with<R>(&self, action: impl FnOnce(&mut T) -> R) -> Option<R>;

    /// [`with`](Self::with), unless the lock is held and `is_abandoned` says that its holder is
    /// gone. A lock that cannot outlive its holder need not ask.
    #[inline(always)]
    fn with_unless<R>(
        &self,
        is_abandoned: impl FnOnce() -> bool,
        action: impl FnOnce(&mut T) -> R,
    ) -> Option<R> {
        let _ = is_abandoned;
        Some(self.with(action))
    }

    /// Runs `action` with no locking, since nobody else can have the value.
    #[inline]
    fn with_mut<R>(&mut self, action: impl FnOnce(&mut T) -> R) -> R {
        self.with(action)
    }
}

/// For one thread.
impl<T> Lock<T> for RefCell<T> {
    fn new(value: T) -> Self {
        RefCell::new(value)
    }

    #[inline]
    fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        action(&mut self.borrow_mut())
    }

    fn try_with<R>(&self, action: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.try_borrow_mut().ok().map(|mut value| action(&mut value))
    }

    #[inline]
    fn with_mut<R>(&mut self, action: impl FnOnce(&mut T) -> R) -> R {
        action(self.get_mut())
    }
}

/// What a [`SpinLock`] does once spinning has not helped.
pub trait Relax {
    /// Lets the lock's holder run. With an operating system, yield: the holder may be preempted.
    fn relax();
}

/// Keeps spinning.
#[derive(Debug)]
pub struct Spin;

impl Relax for Spin {
    fn relax() {
        core::hint::spin_loop();
    }
}

/// A spin lock with exponential back-off, which lets a busy holder keep the data in its cache.
#[derive(Debug)]
pub struct SpinLock<T, R = Spin>(SpinMutex<T>, PhantomData<fn() -> R>);

impl<T, R: Relax> SpinLock<T, R> {
    const FIRST_PAUSE: u32 = 4;
    const LONGEST_PAUSE: u32 = 4096;

    #[cold]
    fn contend_unless(&self, is_abandoned: impl FnOnce() -> bool) -> Option<SpinMutexGuard<'_, T>> {
        (!is_abandoned()).then(|| self.contend())
    }

    #[cold]
    fn contend(&self) -> SpinMutexGuard<'_, T> {
        let mut pause = Self::FIRST_PAUSE;
        loop {
            (0..pause).for_each(|_| core::hint::spin_loop());
            if !self.0.is_locked()
                && let Some(guard) = self.0.try_lock()
            {
                return guard;
            }
            if pause < Self::LONGEST_PAUSE {
                pause *= 4;
            } else {
                R::relax();
            }
        }
    }
}

impl<T, R: Relax> Lock<T> for SpinLock<T, R> {
    fn new(value: T) -> Self {
        Self(SpinMutex::new(value), PhantomData)
    }

    #[inline(always)]
    fn with<U>(&self, action: impl FnOnce(&mut T) -> U) -> U {
        action(&mut self.0.try_lock().unwrap_or_else(|| self.contend()))
    }

    #[inline(always)]
    fn with_unless<U>(
        &self,
        is_abandoned: impl FnOnce() -> bool,
        action: impl FnOnce(&mut T) -> U,
    ) -> Option<U> {
        let mut value = match self.0.try_lock() {
            Some(value) => value,
            None => self.contend_unless(is_abandoned)?,
        };
        Some(action(&mut value))
    }

    fn try_with<U>(&self, action: impl FnOnce(&mut T) -> U) -> Option<U> {
        self.0.try_lock().map(|mut value| action(&mut value))
    }

    #[inline(always)]
    fn with_mut<U>(&mut self, action: impl FnOnce(&mut T) -> U) -> U {
        action(self.0.get_mut())
    }
}
