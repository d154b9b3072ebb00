; Calls a Python function from compiled code, and turns any exception into a failure. A ctypes callback cannot do that:
; a signal's handler may raise before the function's first `try`, and ctypes would then return an arbitrary status.

; struct PythonCall in python_calls.py, and struct CallFailure in structures.py.
%PythonCall = type { ptr, ptr, ptr }  ; call, function, describe
%CallFailure = type { i64, ptr }      ; code, message

@one_address = internal constant [2 x i8] c"K\00"
@undescribed = internal constant [63 x i8] c"a callback raised an exception, and describing it raised again\00"

declare ptr @malloc(i64)
declare ptr @strdup(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyObject_CallFunctionObjArgs(ptr, ...)
declare ptr @PyBytes_AsString(ptr)
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_NormalizeException(ptr, ptr, ptr)
declare void @PyErr_Clear()
declare void @Py_DecRef(ptr)

; The function of an import. `addresses` holds the address of each operand and then of each result.
define ptr @call_python(ptr %call, ptr %addresses, ptr %host) {
entry:
  %fields = load %PythonCall, ptr %call
  %function = extractvalue %PythonCall %fields, 1
  %gil = call i32 @PyGILState_Ensure()
  %returned = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %function, ptr @one_address, ptr %addresses)
  %has_raised = icmp eq ptr %returned, null
  br i1 %has_raised, label %raised, label %done
raised:
  %describe = extractvalue %PythonCall %fields, 2
  %message = call ptr @take_exception(ptr %describe)
  %failure = call ptr @malloc(i64 16)
  %contents = insertvalue %CallFailure { i64 13, ptr null }, ptr %message, 1  ; XLA_FFI_Error_Code_INTERNAL
  store %CallFailure %contents, ptr %failure
  br label %done
done:
  %status = phi ptr [null, %entry], [%failure, %raised]
  call void @Py_DecRef(ptr %returned)  ; This function accepts null.
  call void @PyGILState_Release(i32 %gil)
  ret ptr %status
}

; Clear the current exception, and return a copy of the bytes that `describe(exception[, traceback])` gives for it.
define internal ptr @take_exception(ptr %describe) {
entry:
  %type_at = alloca ptr
  %value_at = alloca ptr
  %traceback_at = alloca ptr
  call void @PyErr_Fetch(ptr %type_at, ptr %value_at, ptr %traceback_at)
  call void @PyErr_NormalizeException(ptr %type_at, ptr %value_at, ptr %traceback_at)
  %type = load ptr, ptr %type_at
  %value = load ptr, ptr %value_at
  %traceback = load ptr, ptr %traceback_at
  %bytes = call ptr (ptr, ...) @PyObject_CallFunctionObjArgs(ptr %describe, ptr %value, ptr %traceback, ptr null)
  %has_raised = icmp eq ptr %bytes, null
  br i1 %has_raised, label %raised, label %described
raised:
  call void @PyErr_Clear()
  br label %done
described:
  %description = call ptr @PyBytes_AsString(ptr %bytes)
  br label %done
done:
  %text = phi ptr [@undescribed, %raised], [%description, %described]
  %message = call ptr @strdup(ptr %text)
  call void @Py_DecRef(ptr %bytes)
  call void @Py_DecRef(ptr %traceback)
  call void @Py_DecRef(ptr %value)
  call void @Py_DecRef(ptr %type)
  ret ptr %message
}
