; Lets Ctrl-C stop a loop in compiled code. interrupts.py gives the rules; this file is the part that runs without the
; GIL: a SIGINT handler that counts presses, and the function that compiled loops poll.

; struct Host and struct CallFailure in structures.py.
%Host = type {
  ptr, ptr, ptr, ptr,  ; poll, imports, xla_api, xla_context
  i64,                 ; 4: when to make sure next that our handler is installed; zero before the call's first poll
  i64,                 ; 5: the number of presses before the call's first poll
  i64                  ; 6: when to stop the call; zero until a press has asked for that
}
%CallFailure = type { i64, ptr }  ; code, message
%timespec = type { i64, i64 }
%sigaction = type { ptr, [31 x i64] }  ; The handler comes first in every libc, and the rest fits in this padding.

@presses = internal global i64 0
@python_handler = internal global ptr null  ; The C handler that ours passes each signal on to.

; interrupts.py sets these three.
@get_handler = global ptr null      ; Returns the Python object that handles SIGINT.
@default_handler = global ptr null  ; The object that raises KeyboardInterrupt.
@is_exiting = global i64 0          ; Whether the interpreter is shutting down, and must not be called.

@message = internal constant [31 x i8] c"Ctrl-C stopped the computation\00"

declare ptr @malloc(i64)
declare ptr @strdup(ptr)
declare i32 @clock_gettime(i32, ptr)
declare i32 @sigaction(i32, ptr, ptr)

define internal void @on_signal(i32 %number, ptr %information, ptr %context) {
  atomicrmw add ptr @presses, i64 1 monotonic
  %next = load atomic ptr, ptr @python_handler monotonic, align 8
  call void %next(i32 %number, ptr %information, ptr %context)
  ret void
}

; Put our handler in front of Python's. Every call of signal.signal puts Python's back, so this is done again and again.
; Ours only ever replaces the first handler that it met: a later one might pass signals on to ours, and so form a cycle.
define void @install() {
entry:
  %action = alloca %sigaction
  call i32 @sigaction(i32 2, ptr null, ptr %action)
  %current = load ptr, ptr %action
  %is_function = icmp ugt ptr %current, inttoptr (i64 1 to ptr)  ; It is neither SIG_DFL nor SIG_IGN.
  br i1 %is_function, label %compare, label %done
compare:
  cmpxchg ptr @python_handler, ptr null, ptr %current monotonic monotonic
  %python = load atomic ptr, ptr @python_handler monotonic, align 8
  %is_python = icmp eq ptr %current, %python
  br i1 %is_python, label %replace, label %done
replace:
  store ptr @on_signal, ptr %action
  call i32 @sigaction(i32 2, ptr %action, ptr null)
  br label %done
done:
  ret void
}

define internal i64 @milliseconds() {
  %time = alloca %timespec
  call i32 @clock_gettime(i32 1, ptr %time)  ; CLOCK_MONOTONIC
  %both = load %timespec, ptr %time
  %seconds = extractvalue %timespec %both, 0
  %nanoseconds = extractvalue %timespec %both, 1
  %whole = mul i64 %seconds, 1000
  %part = udiv i64 %nanoseconds, 1000000
  %total = add i64 %whole, %part
  ret i64 %total
}

; Return null if the call may go on, and otherwise the failure that it should return.
define ptr @poll(ptr %host) {
entry:
  %next_install_field = getelementptr %Host, ptr %host, i32 0, i32 4
  %earlier_presses_field = getelementptr %Host, ptr %host, i32 0, i32 5
  %deadline_field = getelementptr %Host, ptr %host, i32 0, i32 6
  %now = call i64 @milliseconds()
  %presses = load atomic i64, ptr @presses monotonic, align 8
  %next_install = load i64, ptr %next_install_field
  %soon = add i64 %now, 10
  %is_first_poll = icmp eq i64 %next_install, 0
  br i1 %is_first_poll, label %first_poll, label %later_poll

first_poll:  ; A short call ends before it would make the system calls of @install.
  store i64 %soon, ptr %next_install_field
  store i64 %presses, ptr %earlier_presses_field
  ret ptr null

later_poll:
  %is_install_due = icmp sge i64 %now, %next_install
  br i1 %is_install_due, label %install, label %count
install:
  call void @install()
  store i64 %soon, ptr %next_install_field
  br label %count

count:
  %earlier_presses = load i64, ptr %earlier_presses_field
  %new_presses = sub i64 %presses, %earlier_presses
  switch i64 %new_presses, label %stop [i64 0, label %go_on  i64 1, label %pressed_once]

pressed_once:
  %deadline = load i64, ptr %deadline_field
  %is_decided = icmp ne i64 %deadline, 0
  br i1 %is_decided, label %wait, label %decide
decide:
  %is_exiting = load i64, ptr @is_exiting
  %may_ask = icmp eq i64 %is_exiting, 0
  br i1 %may_ask, label %ask, label %stop
ask:
  %get_handler = load ptr, ptr @get_handler
  %handler = call ptr %get_handler()
  %default_handler = load ptr, ptr @default_handler
  %is_default = icmp eq ptr %handler, %default_handler
  %after_grace = add i64 %now, 300
  %new_deadline = select i1 %is_default, i64 %after_grace, i64 9223372036854775807
  store i64 %new_deadline, ptr %deadline_field
  ret ptr null
wait:
  %is_late = icmp sge i64 %now, %deadline
  br i1 %is_late, label %stop, label %go_on

stop:
  %failure = call ptr @malloc(i64 16)
  %message = call ptr @strdup(ptr @message)
  %contents = insertvalue %CallFailure { i64 1, ptr null }, ptr %message, 1  ; XLA_FFI_Error_Code_CANCELLED
  store %CallFailure %contents, ptr %failure
  ret ptr %failure
go_on:
  ret ptr null
}
