; Calls a handler of XLA's foreign function interface (FFI), and provides the API that such a handler calls back.
; The structures named XLA_FFI_* are those of xla/ffi/api/c_api.h, which jaxlib ships. Each starts with its own size and
; a list of extensions, so the fields of interest start at index 2.

%XLA_FFI_Buffer = type { i64, ptr, i32, ptr, i64, ptr }  ; dtype, data, rank, dims
%XLA_FFI_Args = type { i64, ptr, i64, ptr, ptr }         ; size, types, args; XLA_FFI_Rets is the same
%XLA_FFI_Attrs = type { i64, ptr, i64, ptr, ptr, ptr }   ; size, types, names, attrs
%XLA_FFI_CallFrame = type {
  i64, ptr, ptr, ptr, i32,                               ; api, ctx, stage
  %XLA_FFI_Args, %XLA_FFI_Args, %XLA_FFI_Attrs, ptr      ; args, rets, attrs, future
}

; struct Host and struct CallFailure in structures.py, and struct _BoundCall in ffi.py.
; An XLA_FFI_Error is a CallFailure.
%Host = type { ptr, ptr, ptr, ptr }                      ; poll, imports, xla_api, xla_context
%CallFailure = type { i64, ptr }                         ; code, message
%LibraryCall = type {
  ptr, ptr,                                              ; call, handler
  ptr, ptr,                                              ; 2 and 3: the buffers without their data, and their positions
  %XLA_FFI_CallFrame                                     ; 4: all of the frame that is the same in every call
}

declare ptr @aligned_alloc(i64, i64)
declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare ptr @strdup(ptr)

; The function of an import. `addresses` holds the address of each operand and then of each result. The handler is
; given the host as its ctx.
define ptr @call_library(ptr %call, ptr %addresses, ptr %host) {
  %failure = call ptr @call_handler(ptr %call, ptr %addresses, ptr @api, ptr %host)
  ret ptr %failure
}

; The function of an import whose handler is a part of XLA, and so takes any error to be one of XLA's own. The handler
; is given XLA's API and ctx, and must finish before it returns.
define ptr @call_within_xla(ptr %call, ptr %addresses, ptr %host) {
entry:
  %arguments = alloca [5 x ptr]
  %api = call ptr @get(ptr %host, i64 2)
  %context = call ptr @get(ptr %host, i64 3)
  %error = call ptr @call_handler(ptr %call, ptr %addresses, ptr %api, ptr %context)
  %has_error = icmp ne ptr %error, null
  br i1 %has_error, label %convert, label %succeeded
convert:  ; Later versions of the API write a code after the message, so there is room for one.
  %filled = insertvalue { i64, ptr, ptr } { i64 36, ptr null, ptr null }, ptr %error, 2
  store { i64, ptr, ptr } %filled, ptr %arguments
  %get_message = call ptr @get(ptr %api, i64 7)          ; Error_GetMessage
  call void %get_message(ptr %arguments)
  %message = call ptr @get(ptr %arguments, i64 3)
  %failure = call ptr @new_failure(i64 13, ptr %message)  ; XLA_FFI_Error_Code_INTERNAL
  %destroy = call ptr @get(ptr %api, i64 8)              ; Error_Destroy
  call void %destroy(ptr %arguments)
  ret ptr %failure
succeeded:
  ret ptr null
}

define internal ptr @call_handler(ptr %call, ptr %addresses, ptr %api, ptr %context) {
entry:
  %fields = load %LibraryCall, ptr %call
  %handler = extractvalue %LibraryCall %fields, 1
  %templates = extractvalue %LibraryCall %fields, 2
  %positions = extractvalue %LibraryCall %fields, 3
  %common = extractvalue %LibraryCall %fields, 4
  %operands = extractvalue %XLA_FFI_CallFrame %common, 5, 2
  %results = extractvalue %XLA_FFI_CallFrame %common, 6, 2
  %count = add i64 %operands, %results
  %frame = alloca %XLA_FFI_CallFrame
  %buffers = alloca %XLA_FFI_Buffer, i64 %count
  %pointers = alloca ptr, i64 %count
  br label %next_buffer

next_buffer:
  %number = phi i64 [0, %entry], [%following, %fill_buffer]
  %has_more = icmp slt i64 %number, %count
  br i1 %has_more, label %fill_buffer, label %run
fill_buffer:
  %position_at = getelementptr i64, ptr %positions, i64 %number
  %position = load i64, ptr %position_at
  %address_at = getelementptr ptr, ptr %addresses, i64 %position
  %address = load ptr, ptr %address_at
  %template_at = getelementptr %XLA_FFI_Buffer, ptr %templates, i64 %number
  %template = load %XLA_FFI_Buffer, ptr %template_at
  %buffer = insertvalue %XLA_FFI_Buffer %template, ptr %address, 3
  %buffer_at = getelementptr %XLA_FFI_Buffer, ptr %buffers, i64 %number
  store %XLA_FFI_Buffer %buffer, ptr %buffer_at
  %pointer_at = getelementptr ptr, ptr %pointers, i64 %number
  store ptr %buffer_at, ptr %pointer_at
  %following = add i64 %number, 1
  br label %next_buffer

run:
  %result_pointers = getelementptr ptr, ptr %pointers, i64 %operands
  %with_api = insertvalue %XLA_FFI_CallFrame %common, ptr %api, 2
  %with_context = insertvalue %XLA_FFI_CallFrame %with_api, ptr %context, 3
  %with_operands = insertvalue %XLA_FFI_CallFrame %with_context, ptr %pointers, 5, 4
  %whole = insertvalue %XLA_FFI_CallFrame %with_operands, ptr %result_pointers, 6, 4
  store %XLA_FFI_CallFrame %whole, ptr %frame
  %failure = call ptr %handler(ptr %frame)
  %future_field = getelementptr %XLA_FFI_CallFrame, ptr %frame, i32 0, i32 8
  %future = load ptr, ptr %future_field
  %is_finished = icmp eq ptr %future, null
  br i1 %is_finished, label %finished, label %wait
finished:
  ret ptr %failure

wait:  ; A future is one word: null while the work goes on, then a failure, or the future's own address for success.
  call i32 @sched_yield()
  %outcome = load atomic ptr, ptr %future acquire, align 8
  %is_pending = icmp eq ptr %outcome, null
  br i1 %is_pending, label %wait, label %resolved
resolved:
  %is_success = icmp eq ptr %outcome, %future
  %late_failure = select i1 %is_success, ptr null, ptr %outcome
  call void @free(ptr %future)
  ret ptr %late_failure
}

; XLA_FFI_Api, version 0.3.
@api = internal constant { i64, ptr, { i64, ptr, i32, i32 }, ptr, [21 x ptr] } {
  i64 192, ptr null, { i64, ptr, i32, i32 } { i64 24, ptr null, i32 0, i32 3 }, ptr null,
  [21 x ptr] [
    ptr @error_create, ptr @error_get_message, ptr @error_destroy,
    ptr @unsupported,                                    ; Handler_Register
    ptr @unsupported,                                    ; Stream_Get
    ptr @unsupported,                                    ; Type_Register
    ptr @user_data,
    ptr @unsupported, ptr @unsupported,                  ; State_Set and State_Get; see stateful_calls.py
    ptr @memory_allocate, ptr @memory_free,
    ptr @pool_schedule, ptr @pool_threads, ptr @future_create, ptr @future_succeed, ptr @future_fail,
    ptr @run_id, ptr @device_ordinal,
    ptr @unsupported, ptr @unsupported, ptr @unsupported ; What later versions added, for handlers that do not check.
  ]
}

; Return the word numbered `index` among an API function's arguments, or overwrite it.
define internal ptr @get(ptr %arguments, i64 %index) {
  %field = getelementptr ptr, ptr %arguments, i64 %index
  %value = load ptr, ptr %field
  ret ptr %value
}

define internal void @set(ptr %arguments, i64 %index, ptr %value) {
  %field = getelementptr ptr, ptr %arguments, i64 %index
  store ptr %value, ptr %field
  ret void
}

define internal ptr @new_failure(i64 %code, ptr %message) {
  %failure = call ptr @calloc(i64 1, i64 16)
  %copy = call ptr @strdup(ptr %message)
  store i64 %code, ptr %failure
  call void @set(ptr %failure, i64 1, ptr %copy)
  ret ptr %failure
}

@unsupported_message = internal constant [56 x i8] c"hlokiln does not provide this function of XLA's FFI API\00"

define internal ptr @unsupported(ptr %arguments) {
  %failure = call ptr @new_failure(i64 12, ptr @unsupported_message)  ; XLA_FFI_Error_Code_UNIMPLEMENTED
  ret ptr %failure
}

define internal ptr @error_create(ptr %arguments) {      ; message, code
  %message = call ptr @get(ptr %arguments, i64 2)
  %code_field = getelementptr ptr, ptr %arguments, i64 3
  %code = load i32, ptr %code_field
  %wide_code = zext i32 %code to i64
  %failure = call ptr @new_failure(i64 %wide_code, ptr %message)
  ret ptr %failure
}

define internal void @error_get_message(ptr %arguments) {  ; error, message (out)
  %failure = call ptr @get(ptr %arguments, i64 2)
  %message = call ptr @get(ptr %failure, i64 1)
  call void @set(ptr %arguments, i64 3, ptr %message)
  ret void
}

define internal void @error_destroy(ptr %arguments) {    ; error
  %failure = call ptr @get(ptr %arguments, i64 2)
  %message = call ptr @get(ptr %failure, i64 1)
  call void @free(ptr %message)
  call void @free(ptr %failure)
  ret void
}

define internal ptr @memory_allocate(ptr %arguments) {   ; ctx, size, alignment, data (out)
  %size_field = getelementptr i64, ptr %arguments, i64 3
  %alignment_field = getelementptr i64, ptr %arguments, i64 4
  %size = load i64, ptr %size_field
  %alignment = load i64, ptr %alignment_field
  %data = call ptr @aligned_alloc(i64 %alignment, i64 %size)
  call void @set(ptr %arguments, i64 5, ptr %data)
  ret ptr null
}

define internal ptr @memory_free(ptr %arguments) {       ; ctx, size, data
  %data = call ptr @get(ptr %arguments, i64 4)
  call void @free(ptr %data)
  ret ptr null
}

; Pass a request on to the function at word `index` of XLA's own API, if XLA is making this call, and return whether it
; succeeded. Handlers then split their batches over the same threads as under XLA.
define internal i1 @ask_xla(ptr %arguments, i64 %index) {
entry:
  %destroy_arguments = alloca { i64, ptr, ptr }
  %host = call ptr @get(ptr %arguments, i64 2)
  %api = call ptr @get(ptr %host, i64 2)
  %has_xla = icmp ne ptr %api, null
  br i1 %has_xla, label %ask, label %failed
ask:
  %xla_context = call ptr @get(ptr %host, i64 3)
  %function = call ptr @get(ptr %api, i64 %index)
  call void @set(ptr %arguments, i64 2, ptr %xla_context)
  %error = call ptr %function(ptr %arguments)
  %has_error = icmp ne ptr %error, null
  br i1 %has_error, label %discard_error, label %succeeded
discard_error:
  %filled = insertvalue { i64, ptr, ptr } { i64 24, ptr null, ptr null }, ptr %error, 2
  store { i64, ptr, ptr } %filled, ptr %destroy_arguments
  %destroy = call ptr @get(ptr %api, i64 8)              ; Error_Destroy
  call void %destroy(ptr %destroy_arguments)
  br label %failed
succeeded:
  ret i1 true
failed:
  ret i1 false
}

define internal ptr @user_data(ptr %arguments) {         ; ctx, type, data (out)
entry:
  %is_found = call i1 @ask_xla(ptr %arguments, i64 12)
  br i1 %is_found, label %found, label %missing
found:
  ret ptr null
missing:
  %failure = call ptr @unsupported(ptr %arguments)
  ret ptr %failure
}

define internal ptr @pool_schedule(ptr %arguments) {     ; ctx, task, data
entry:
  %is_scheduled = call i1 @ask_xla(ptr %arguments, i64 17)
  br i1 %is_scheduled, label %done, label %run_here
run_here:
  %task = call ptr @get(ptr %arguments, i64 3)
  %data = call ptr @get(ptr %arguments, i64 4)
  call void %task(ptr %data)
  br label %done
done:
  ret ptr null
}

define internal ptr @pool_threads(ptr %arguments) {      ; ctx, the address for the number of threads
  %threads = call ptr @get(ptr %arguments, i64 3)
  store i64 1, ptr %threads
  call i1 @ask_xla(ptr %arguments, i64 18)
  ret ptr null
}

define internal ptr @run_id(ptr %arguments) {            ; ctx, id (out)
  call void @set(ptr %arguments, i64 3, ptr null)
  call i1 @ask_xla(ptr %arguments, i64 22)
  ret ptr null
}

define internal ptr @device_ordinal(ptr %arguments) {    ; ctx, ordinal (out)
  %ordinal = getelementptr ptr, ptr %arguments, i64 3
  store i32 0, ptr %ordinal
  call i1 @ask_xla(ptr %arguments, i64 23)
  ret ptr null
}

define internal ptr @future_create(ptr %arguments) {     ; future (out)
  %future = call ptr @calloc(i64 1, i64 8)
  call void @set(ptr %arguments, i64 2, ptr %future)
  ret ptr null
}

define internal ptr @future_succeed(ptr %arguments) {    ; future
  %future = call ptr @get(ptr %arguments, i64 2)
  store atomic ptr %future, ptr %future release, align 8
  ret ptr null
}

define internal ptr @future_fail(ptr %arguments) {       ; future, error
  %future = call ptr @get(ptr %arguments, i64 2)
  %failure = call ptr @get(ptr %arguments, i64 3)
  store atomic ptr %failure, ptr %future release, align 8
  ret ptr null
}
