; Each function takes three consecutive rows a, b and c of `count` > 0 numbers, and replaces a with a * b + c,
; rounded once.

define void @fma_f32(ptr %a, i64 %count) {
entry:
  %b = getelementptr float, ptr %a, i64 %count
  %c = getelementptr float, ptr %b, i64 %count
  br label %loop

loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  %at.a = getelementptr float, ptr %a, i64 %i
  %at.b = getelementptr float, ptr %b, i64 %i
  %at.c = getelementptr float, ptr %c, i64 %i
  %x = load float, ptr %at.a
  %y = load float, ptr %at.b
  %z = load float, ptr %at.c
  %result = call float @llvm.fma.f32(float %x, float %y, float %z)
  store float %result, ptr %at.a
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %loop, label %done

done:
  ret void
}

define void @fma_f64(ptr %a, i64 %count) {
entry:
  %b = getelementptr double, ptr %a, i64 %count
  %c = getelementptr double, ptr %b, i64 %count
  br label %loop

loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  %at.a = getelementptr double, ptr %a, i64 %i
  %at.b = getelementptr double, ptr %b, i64 %i
  %at.c = getelementptr double, ptr %c, i64 %i
  %x = load double, ptr %at.a
  %y = load double, ptr %at.b
  %z = load double, ptr %at.c
  %result = call double @llvm.fma.f64(double %x, double %y, double %z)
  store double %result, ptr %at.a
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %loop, label %done

done:
  ret void
}
