; The FFI handler through which XLA runs a program that hlokiln compiled. It takes no lock, and never the GIL except to
; look a program up while XLA compiles its wrapper. The XLA_FFI_* structures are those of xla/ffi/api/c_api.h.

%XLA_FFI_Buffer = type { i64, ptr, i32, ptr }            ; dtype, data
%XLA_FFI_Args = type { i64, ptr, i64, ptr, ptr }         ; size, types, args; XLA_FFI_Rets is the same
%XLA_FFI_Attrs = type { i64, ptr, i64, ptr, ptr, ptr }   ; size, types, names, attrs
%XLA_FFI_CallFrame = type {
  i64, ptr, ptr, ptr, i32,                               ; extension_start, api, ctx, stage
  %XLA_FFI_Args, %XLA_FFI_Args, %XLA_FFI_Attrs           ; args, rets, attrs
}
%XLA_FFI_ByteSpan = type { ptr, i64 }
%XLA_FFI_Extension = type { i64, i32, ptr, ptr }         ; type, next, and for a query of metadata, the metadata
%XLA_FFI_Version = type { i64, ptr, i32, i32 }
%XLA_FFI_Metadata = type { i64, %XLA_FFI_Version, i32, i64 }  ; api_version, traits, state_type_id
%XLA_FFI_Api = type { i64, ptr, %XLA_FFI_Version, ptr, [9 x ptr] }
%XLA_FFI_State_Args = type { i64, ptr, ptr, i32, ptr, ptr }   ; ctx, stage, type_id, state
%XLA_FFI_Error_Args = type { i64, ptr, ptr, i32 }        ; message, code

; struct Host and struct CallFailure in runtime/host/structures.py, and struct _Program in handler.py.
%Host = type { ptr, ptr, ptr, ptr, [3 x i64] }           ; poll, imports, xla_api, xla_context
%CallFailure = type { i64, ptr }                         ; code, message
%Program = type {
  i64,                                                   ; 0: its users, which are mostly XLA's executables
  ptr, i64,                                              ; 1 and 2: the entry function, and whether it returns a status
  i64, i64,                                              ; 3 and 4: the bytes of the arena, and of it and the scratch
  i64,                                                   ; 5: whether a seed follows the parameters
  [6 x ptr],                                             ; 6: the words that start the frame, as in format/abi.py
  %Host                                                  ; 7
}

; handler.py sets the first two, and XLA the third.
@find_program = global ptr null                          ; Returns the program of a name, or null.
@seed = global i64 0
@type_id = global i64 0
@releases = global i64 0                                 ; How often a program has lost its last user.

; The arena and the scratch of the last call to finish, after a cache line that starts with their size. All programs
; share it, so memory stays warm, and a thousand loaded programs hold only as much of it as the largest needs.
; One of more than a gibibyte is freed instead, or a single large call would hold that memory until the process ends.
@spare_workspace = internal global ptr null

@no_program = internal constant [74 x i8] c"this executable runs code of hlokiln's that is not loaded in this process\00"
@no_memory = internal constant [56 x i8] c"Out of memory for the computation's intermediate arrays\00"

declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare ptr @strndup(ptr, i64)

; XLA calls this once for each wrapper. It keeps the program as the call's state, and releases it when the executable and
; all of its runs have ended.
define ptr @instantiate(ptr %call) {
entry:
  %arguments = alloca %XLA_FFI_State_Args
  %is_query = call i1 @answer_query(ptr %call)
  br i1 %is_query, label %answered, label %find
answered:
  ret ptr null
find:
  %frame = load %XLA_FFI_CallFrame, ptr %call
  %values = extractvalue %XLA_FFI_CallFrame %frame, 7, 5
  %span_address = load ptr, ptr %values
  %span = load %XLA_FFI_ByteSpan, ptr %span_address
  %characters = extractvalue %XLA_FFI_ByteSpan %span, 0
  %length = extractvalue %XLA_FFI_ByteSpan %span, 1
  %name = call ptr @strndup(ptr %characters, i64 %length)
  %find_program = load ptr, ptr @find_program
  %program = call ptr %find_program(ptr %name)
  call void @free(ptr %name)
  %is_missing = icmp eq ptr %program, null
  br i1 %is_missing, label %missing, label %keep
missing:
  %error = call ptr @new_error(ptr %call, i32 5, ptr @no_program)  ; XLA_FFI_Error_Code_NOT_FOUND
  ret ptr %error
keep:
  call void @retain(ptr %program)
  %outcome = call ptr @access_state(ptr %call, i64 7, ptr %arguments, ptr %program)  ; XLA_FFI_State_Set
  ret ptr %outcome
}

define void @retain(ptr %program) {
  atomicrmw add ptr %program, i64 1 seq_cst
  ret void
}

define void @release(ptr %program) {
  %users = atomicrmw sub ptr %program, i64 1 seq_cst
  %was_last = icmp eq i64 %users, 1
  %count = zext i1 %was_last to i64
  atomicrmw add ptr @releases, i64 %count seq_cst
  ret void
}

define ptr @execute(ptr %call) {
entry:
  %arguments = alloca %XLA_FFI_State_Args
  %host = alloca %Host
  %seed = alloca i64
  %is_query = call i1 @answer_query(ptr %call)
  br i1 %is_query, label %succeeded, label %get_program
get_program:
  %state_error = call ptr @access_state(ptr %call, i64 8, ptr %arguments, ptr null)  ; XLA_FFI_State_Get
  %has_program = icmp eq ptr %state_error, null
  br i1 %has_program, label %get_memory, label %without_program
without_program:
  ret ptr %state_error

get_memory:
  %state_field = getelementptr %XLA_FFI_State_Args, ptr %arguments, i32 0, i32 5
  %state = load ptr, ptr %state_field
  %program = load %Program, ptr %state
  %bytes = extractvalue %Program %program, 4
  %workspace = call ptr @take_workspace(i64 %bytes)
  %has_memory = icmp ne ptr %workspace, null
  br i1 %has_memory, label %run, label %without_memory
without_memory:
  %memory_error = call ptr @new_error(ptr %call, i32 8, ptr @no_memory)  ; XLA_FFI_Error_Code_RESOURCE_EXHAUSTED
  ret ptr %memory_error

run:  ; The frame is the fixed words, the parameters, perhaps a seed, and the results.
  %frame = load %XLA_FFI_CallFrame, ptr %call
  %parameters = extractvalue %XLA_FFI_CallFrame %frame, 5, 2
  %parameter_buffers = extractvalue %XLA_FFI_CallFrame %frame, 5, 4
  %results = extractvalue %XLA_FFI_CallFrame %frame, 6, 2
  %result_buffers = extractvalue %XLA_FFI_CallFrame %frame, 6, 4
  %arrays = add i64 %parameters, %results
  %size = add i64 %arrays, 7
  %words = alloca ptr, i64 %size

  %arena = getelementptr i8, ptr %workspace, i64 64
  %arena_bytes = extractvalue %Program %program, 3
  %scratch = getelementptr i8, ptr %arena, i64 %arena_bytes
  %fixed = extractvalue %Program %program, 6
  %with_scratch = insertvalue [6 x ptr] %fixed, ptr %scratch, 2
  %with_arena = insertvalue [6 x ptr] %with_scratch, ptr %arena, 4
  store [6 x ptr] %with_arena, ptr %words

  %first_parameter = getelementptr ptr, ptr %words, i64 6
  call void @copy_addresses(ptr %parameter_buffers, i64 %parameters, ptr %first_parameter)
  %seeds = extractvalue %Program %program, 5
  %step = mul i64 %seeds, u0xD1B54A32D192ED03            ; Any large odd step keeps the streams of two calls apart.
  %fresh_seed = atomicrmw add ptr @seed, i64 %step monotonic
  store i64 %fresh_seed, ptr %seed
  %seed_word = getelementptr ptr, ptr %first_parameter, i64 %parameters
  store ptr %seed, ptr %seed_word
  %first_result = getelementptr ptr, ptr %seed_word, i64 %seeds
  call void @copy_addresses(ptr %result_buffers, i64 %results, ptr %first_result)

  %api = extractvalue %XLA_FFI_CallFrame %frame, 2
  %context = extractvalue %XLA_FFI_CallFrame %frame, 3
  %plain_host = extractvalue %Program %program, 7
  %with_api = insertvalue %Host %plain_host, ptr %api, 2
  %whole_host = insertvalue %Host %with_api, ptr %context, 3
  store %Host %whole_host, ptr %host

  %entry_function = extractvalue %Program %program, 1
  %status = call ptr %entry_function(ptr %words, ptr %host)
  call void @give_back_workspace(ptr %workspace)
  %returns_status = extractvalue %Program %program, 2
  %is_hosted = icmp ne i64 %returns_status, 0
  %is_nonzero = icmp ne ptr %status, null
  %has_failed = select i1 %is_hosted, i1 %is_nonzero, i1 false
  br i1 %has_failed, label %failed, label %succeeded

failed:
  %failure = load %CallFailure, ptr %status
  %code = extractvalue %CallFailure %failure, 0
  %message = extractvalue %CallFailure %failure, 1
  %narrow_code = trunc i64 %code to i32
  %error = call ptr @new_error(ptr %call, i32 %narrow_code, ptr %message)
  call void @free(ptr %message)
  call void @free(ptr %status)
  ret ptr %error
succeeded:
  ret ptr null
}

define internal ptr @take_workspace(i64 %bytes) {
entry:
  %spare = atomicrmw xchg ptr @spare_workspace, ptr null acq_rel
  %has_spare = icmp ne ptr %spare, null
  br i1 %has_spare, label %measure, label %allocate
measure:
  %spare_bytes = load i64, ptr %spare
  %fits = icmp uge i64 %spare_bytes, %bytes
  br i1 %fits, label %reuse, label %allocate
reuse:
  ret ptr %spare
allocate:
  call void @free(ptr %spare)
  %total = add i64 %bytes, 64
  %fresh = call ptr @aligned_alloc(i64 64, i64 %total)
  %has_failed = icmp eq ptr %fresh, null
  br i1 %has_failed, label %done, label %label_size
label_size:
  store i64 %bytes, ptr %fresh
  br label %done
done:
  ret ptr %fresh
}

define internal void @give_back_workspace(ptr %workspace) {
entry:
  %bytes = load i64, ptr %workspace
  %is_large = icmp ugt i64 %bytes, u0x40000000
  br i1 %is_large, label %done, label %keep
keep:
  %displaced = atomicrmw xchg ptr @spare_workspace, ptr %workspace acq_rel
  br label %done
done:
  %unwanted = phi ptr [%workspace, %entry], [%displaced, %keep]
  call void @free(ptr %unwanted)
  ret void
}

define internal void @copy_addresses(ptr %buffers, i64 %count, ptr %words) {
entry:
  br label %next
next:
  %number = phi i64 [0, %entry], [%following, %copy]
  %has_more = icmp slt i64 %number, %count
  br i1 %has_more, label %copy, label %done
copy:
  %buffer_at = getelementptr ptr, ptr %buffers, i64 %number
  %buffer = load ptr, ptr %buffer_at
  %data_field = getelementptr %XLA_FFI_Buffer, ptr %buffer, i32 0, i32 3
  %data = load ptr, ptr %data_field
  %word = getelementptr ptr, ptr %words, i64 %number
  store ptr %data, ptr %word
  %following = add i64 %number, 1
  br label %next
done:
  ret void
}

; While it registers a handler, XLA calls it with an extension that asks for its metadata. Answer that, if this is it.
define internal i1 @answer_query(ptr %call) {
entry:
  %extension_field = getelementptr %XLA_FFI_CallFrame, ptr %call, i32 0, i32 1
  %extension_address = load ptr, ptr %extension_field
  %has_extension = icmp ne ptr %extension_address, null
  br i1 %has_extension, label %inspect, label %ordinary
inspect:
  %extension = load %XLA_FFI_Extension, ptr %extension_address
  %type = extractvalue %XLA_FFI_Extension %extension, 1
  %is_query = icmp eq i32 %type, 1                       ; XLA_FFI_Extension_Metadata
  br i1 %is_query, label %answer, label %ordinary
answer:
  %metadata = extractvalue %XLA_FFI_Extension %extension, 3
  %version_field = getelementptr %XLA_FFI_Metadata, ptr %metadata, i32 0, i32 1
  %traits_field = getelementptr %XLA_FFI_Metadata, ptr %metadata, i32 0, i32 2
  %type_field = getelementptr %XLA_FFI_Metadata, ptr %metadata, i32 0, i32 3
  %type_id = load i64, ptr @type_id
  store %XLA_FFI_Version { i64 24, ptr null, i32 0, i32 3 }, ptr %version_field
  store i32 0, ptr %traits_field
  store i64 %type_id, ptr %type_field
  ret i1 true
ordinary:
  ret i1 false
}

; Call State_Set or State_Get, which `index` picks among the API's functions.
define internal ptr @access_state(ptr %call, i64 %index, ptr %arguments, ptr %state) {
  %frame = load %XLA_FFI_CallFrame, ptr %call
  %api = extractvalue %XLA_FFI_CallFrame %frame, 2
  %context = extractvalue %XLA_FFI_CallFrame %frame, 3
  %with_context = insertvalue %XLA_FFI_State_Args { i64 48, ptr null, ptr null, i32 0, ptr @type_id, ptr null }, ptr %context, 2
  %whole = insertvalue %XLA_FFI_State_Args %with_context, ptr %state, 5
  store %XLA_FFI_State_Args %whole, ptr %arguments
  %function_field = getelementptr %XLA_FFI_Api, ptr %api, i32 0, i32 4, i64 %index
  %function = load ptr, ptr %function_field
  %error = call ptr %function(ptr %arguments)
  ret ptr %error
}

define internal ptr @new_error(ptr %call, i32 %code, ptr %message) {
  %arguments = alloca %XLA_FFI_Error_Args
  %api_field = getelementptr %XLA_FFI_CallFrame, ptr %call, i32 0, i32 2
  %api = load ptr, ptr %api_field
  %with_message = insertvalue %XLA_FFI_Error_Args { i64 28, ptr null, ptr null, i32 0 }, ptr %message, 2
  %whole = insertvalue %XLA_FFI_Error_Args %with_message, i32 %code, 3
  store %XLA_FFI_Error_Args %whole, ptr %arguments
  %function_field = getelementptr %XLA_FFI_Api, ptr %api, i32 0, i32 4, i32 0  ; XLA_FFI_Error_Create
  %function = load ptr, ptr %function_field
  %error = call ptr %function(ptr %arguments)
  ret ptr %error
}
