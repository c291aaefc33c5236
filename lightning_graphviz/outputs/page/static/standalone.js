// Outside TensorBoard, nobody else calls `render`.
import { render } from "./index.js";

render();
