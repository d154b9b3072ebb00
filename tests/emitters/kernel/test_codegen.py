from tests.hlokiln.support import in_new_process


def test_compiling_changes_nothing_for_other_users_of_llvmlite():
    """The loop is one that strength reduction rewrites, and hlokiln turns that pass off for its own code."""
    program = '''
import llvmlite.binding as llvm
import emitters

LOOP = """define void @f(ptr %p, i64 %n) {
entry:
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  %scaled = mul i64 %i, 12345
  %at = getelementptr i32, ptr %p, i64 %scaled
  store i32 1, ptr %at
  %next = add i64 %i, 1
  %more = icmp ne i64 %next, %n
  br i1 %more, label %loop, label %done
done:
  ret void
}"""

def assembly():
    llvm.initialize_native_target(), llvm.initialize_native_asmprinter()
    return llvm.Target.from_default_triple().create_target_machine().emit_assembly(llvm.parse_assembly(LOOP))

before = assembly()
emitters.compile("ENTRY e { x = f32[100] parameter(0)  ROOT y = f32[100] negate(x) }")
after = assembly()
llvm.set_option("", "-disable-lsr")
print(after == before, assembly() == before)
'''
    assert in_new_process(program).split() == ["True", "False"]
